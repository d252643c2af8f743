"""What an engine is told of a container with shared data, and what is kept in its label."""

from collections.abc import Mapping
from typing import Any

import msgspec

from stower.common.docker import labels
from stower.common.docker.container_paths import absolute, is_within
from stower.common.docker.shared_data import bind_at
from stower.common.errors import StowerError
from stower.common.model.protocol import SharedData
from stower.common.model.values import Value
from stower.executor.runtimes import LaunchError, with_env
from stower.executor.runtimes.docker import account_files
from stower.executor.runtimes.shared_data import stage

Json = dict[str, Any]

_OVERRULED = ("user", "groupadd", "privileged", "capadd", "capabilities", "capdrop", "securityopt")


class BindRecord(Value, frozen=True):
    """This is a label of the container, so it lasts exactly as long as the container does."""

    container: str  # An image can bring the label too, but cannot know this name.
    data: SharedData
    folder: str  # The engine looks for the data here.
    files: tuple[str, ...]  # These targets are files, and the others are folders.


def record_in(given: Mapping[str, str]) -> BindRecord | None:
    """Return the record among a container's labels, if it has shared data."""
    if not (text := given.get(labels.SHARED_DATA)):
        return None
    try:
        record = msgspec.json.decode(text, type=BindRecord)
    except ValueError:
        return None
    return record if record.container == given.get(labels.CONTAINER) else None


def with_binds(config: Json, record: BindRecord, secret: str) -> Json:
    data, account = record.data, record.data.account
    mounts = [
        {
            "Type": "bind",
            "Source": stage.place_of(record.folder, data.binds, outer),
            "Target": outer.target,
            # The executor's own mounts are what is read-only. The engine must not change them.
            "ReadOnly": all(b.read_only for b in data.binds if is_within(b.target, outer.target)),
        }
        for outer in stage.outermost(data.binds)
    ]
    host = _without_powers(config["HostConfig"])
    groups = account_files.secret_names(account, secret)
    if host.get("ReadonlyRootfs"):  # No file can be written that would have the secret names.
        groups = [str(gid) for gid in account.gids[1:]]
    host |= {
        "Mounts": [*(host.get("Mounts") or ()), *mounts],
        "GroupAdd": groups,
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
    }
    login = account_files.login_of(account)
    usual = {"HOME": account_files.home_of(data), "USER": login, "LOGNAME": login}
    given = {entry.partition("=")[0] for entry in config.get("Env") or () if "=" in entry}
    config = with_env(config, *(f"{k}={v}" for k, v in usual.items() if k not in given))
    return _without_powers(config) | {
        "User": f"{account.uid}:{account.gids[0]}",
        "HostConfig": host,
        "Labels": config["Labels"] | {labels.SHARED_DATA: msgspec.json.encode(record).decode()},
    }


def _without_powers(options: Json) -> Json:
    return {name: value for name, value in options.items() if name.casefold() not in _OVERRULED}


def volumes_of(found: Mapping[str, Any]) -> list[Json]:
    return [each for each in found.get("Mounts") or () if each["Type"] == "volume"]


def checked_targets(found: Mapping[str, Any], data: SharedData) -> list[str]:
    """Return where the engine mounts anything in a container, its image's volumes included.

    The engine makes and follows those paths as root, so none may lead through the user's files.
    """
    volumes = [absolute(each["Destination"]) for each in volumes_of(found)]
    tmpfs = [each["Destination"] for each in found["Mounts"] if each["Type"] == "tmpfs"]
    others = [*volumes, *map(absolute, (*tmpfs, *(found["HostConfig"].get("Tmpfs") or ())))]
    targets = [*others, *(each.target for each in stage.outermost(data.binds))]
    for target in targets:
        if target in ("/etc", "/etc/passwd", "/etc/group"):
            raise StowerError(f"with shared data, nothing can be mounted at {target}")
        if target in others and (bind := bind_at(data.binds, target)):
            raise StowerError(
                f"no volume or tmpfs can be at {target}, within the shared data at {bind.target}"
            )
        if around := [each for each in volumes if each != target and is_within(target, each)]:
            raise StowerError(
                f"with shared data, nothing can be at {target}, within the volume at {around[0]}"
            )
    return targets


def check_form(data: SharedData) -> None:
    """Any framework may have written the task."""
    for bind in data.binds:
        paths = (bind.root, bind.source, bind.target)
        is_clean = all(path == absolute(path) and path.isprintable() for path in paths)
        if not (is_clean and is_within(bind.source, bind.root)):
            raise LaunchError(f"the task's bind of {bind.source[:200]!a} is malformed")
    if not data.account.gids or max(data.account.uid, *data.account.gids) >> 31:
        raise LaunchError("the task's account needs a uid and a group, each below 2147483648")
