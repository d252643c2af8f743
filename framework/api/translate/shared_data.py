"""Reads the paths of the node that a create request mounts, and holds them to the declared ones."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stower.common.config.settings import USER_IN_PATH
from stower.common.docker.container_paths import absolute, is_within
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError
from stower.common.model.protocol import Account, Bind
from stower.common.text.units import some
from stower.framework.api.translate.forms import Config, HostConfigForm, is_set

Json = dict[str, Any]

MOST_BINDS = 64
_LONGEST_PATH = 1024
# The last three are hints for Docker Desktop, which mean nothing on Linux.
_MODES = ("ro", "rw", "private", "rprivate", "consistent", "cached", "delegated")
# Compose sends `CreateMountpoint` for every short bind. Even so, a missing path is an error.
_BIND_OPTIONS = ("createmountpoint", "readonlyforcerecursive")
_PROTECTIONS = ("no-new-privileges", "no-new-privileges:true", "no-new-privileges=true")


class AskedBind(NamedTuple):
    source: str
    target: str
    modes: list[str]  # These are the words that may follow the second colon of `-v`.


def asked_binds(host: Json) -> Iterator[AskedBind]:
    for bind in filter(_is_of_node, host.get("Binds") or ()):
        source, target, *modes = bind.split(":", 2)
        yield AskedBind(source, target, modes[0].split(",") if modes else [])
    for mount in host.get("Mounts") or ():
        if mount.get("Type") == "bind":
            modes = ["ro"] if mount.get("ReadOnly") else []
            modes += _modes_in(mount.get("BindOptions") or {})
            yield AskedBind(mount.get("Source") or "", mount.get("Target") or "", modes)


def _modes_in(options: Json) -> Iterator[str]:
    for name, value in options.items():
        if is_set(value) and name.casefold() not in _BIND_OPTIONS:
            yield str(value) if name.casefold() == "propagation" else name


def _is_of_node(bind: str) -> bool:
    return bind.startswith("/") and ":" in bind


def remove_binds(host: Json) -> None:
    """Take the binds out of a request. An engine must never get their paths as they were given."""
    if host.get("Binds"):
        host["Binds"] = [each for each in host["Binds"] if not _is_of_node(each)]
    if host.get("Mounts"):
        host["Mounts"] = [each for each in host["Mounts"] if each.get("Type") != "bind"]


def declared_for(mounts: Mapping[str, str], user: str) -> dict[str, str]:
    """Return what one user may mount. If two entries come to one path, read-only wins."""
    is_file_name = "/" not in user and user not in ("", ".", "..")
    declared: dict[str, str] = {}
    for path, mode in sorted(mounts.items(), key=lambda entry: entry[1] == "ro"):
        if is_file_name or USER_IN_PATH not in path:
            declared[path.replace(USER_IN_PATH, user)] = mode
    return dict(sorted(declared.items()))


def show_declared(declared: Mapping[str, str]) -> list[str]:
    return [f"{path} ({mode})" for path, mode in declared.items()]


def checked_bind(asked: AskedBind, declared: Mapping[str, str]) -> Bind:
    for path in (asked.source, asked.target):
        if not path.startswith("/") or not path.isprintable() or len(path) > _LONGEST_PATH:
            raise StowerError(
                f"invalid mount path {path[:200]!a}: it must be absolute, and have at most "
                f"{_LONGEST_PATH} printable characters"
            )
    source, target = absolute(asked.source), absolute(asked.target)
    if (root := _root_of(source, declared)) is None:
        raise HttpError(
            403,
            f"{source} is not shared data. You may mount {some(show_declared(declared), 10)}, "
            "and what lies below. An operator can declare more in [framework.mounts]",
        )
    if target == "/":
        raise StowerError(f"{source} cannot be mounted at /")
    if strange := [mode for mode in asked.modes if mode not in _MODES]:
        raise StowerError(f"{source}: shared data takes no mount option {strange[0][:80]!a}")
    return Bind(root, source, target, "ro" in asked.modes or not may_write(source, declared))


def _root_of(source: str, declared: Mapping[str, str]) -> str | None:
    return max((path for path in declared if is_within(source, path)), key=len, default=None)


def may_write(source: str, declared: Mapping[str, str]) -> bool:
    """Links may lead anywhere within a root, so nothing in a writable one can be read-only."""
    if (root := _root_of(source, declared)) is None:
        return False
    return all(mode == "rw" for path, mode in declared.items() if is_within(path, root))


def is_declared(bind: Bind, declared: Mapping[str, str]) -> bool:
    """Whether a bind that was allowed once would be allowed now."""
    is_within_root = any(is_within(bind.root, path) for path in declared)
    return is_within_root and (bind.read_only or may_write(bind.source, declared))


def account_for(config: Config, account: Account) -> Account:
    """Refuse what would make a container more than its user. `--user` may choose among groups."""
    host = config.HostConfig or HostConfigForm()
    asked = {
        "--privileged": host.Privileged,
        "--cap-add": host.CapAdd or host.Capabilities,
        "--security-opt": any(each not in _PROTECTIONS for each in host.SecurityOpt or ()),
        "--pid host": host.PidMode == "host",
    }
    for option in filter(asked.get, asked):
        raise refusal(option, account)
    gids = {str(gid): gid for gid in account.gids}
    for group in host.GroupAdd or ():
        if group not in gids:
            raise refusal(f"--group-add {group[:80]!a}", account)
    user, _, group = (config.User or "").partition(":")
    if user not in ("", account.name, str(account.uid)) or (group and group not in gids):
        raise refusal(f"--user {(config.User or '')[:80]!a}", account)
    primary = gids[group] if group else account.gids[0]
    return Account(account.name, account.uid, tuple(dict.fromkeys((primary, *account.gids))))


def is_same_user(given: str, account: Account) -> bool:
    """Whether the `--user` of an exec names the user that the container runs as."""
    user, _, group = given.partition(":")
    return user in ("", account.name, str(account.uid)) and group in ("", str(account.gids[0]))


def refusal(option: str, account: Account) -> HttpError:
    groups = ",".join(map(str, account.gids))
    return HttpError(
        403,
        f"{option} is refused: a container with shared data runs as {account.name} "
        f"(uid {account.uid}, groups {groups}), and as nobody else",
    )
