"""Gives a container's user a name, groups and a home folder.

An engine looks a further group up in the container's /etc/group, by name first even if it is given
a number. So the line `200:x:0:` in an image would turn the group 200 into root's. Therefore the
engine is given names that nobody can guess, which only the file that is written here has. If the
engine reads any other file, the start fails.

Nothing can be written into a read-only container. The engine is then given the numbers, and an
image with a group whose name could be taken for one of them is refused.
"""

import contextlib
import grp
import io
import os
import re
import tarfile
from collections.abc import Sequence

from stower.common.docker.shared_data import bind_at
from stower.common.errors import StowerError
from stower.common.model.protocol import Account, SharedData

_NAME = r"[a-zA-Z_][\w.$-]{0,62}"
# Only lines of these forms are kept, so no name in them can be taken for a number.
_USER_LINE = re.compile(rf"({_NAME}):[^:]*:(\d+):\d+:[^:]*:[^:]*:[^:]*", re.ASCII)
_GROUP_LINE = re.compile(rf"({_NAME}):[^:]*:(\d+):[\w.$,-]*", re.ASCII)
_SPARE_HOME = "/stower-home"


def login_of(account: Account) -> str:
    return account.name if re.fullmatch(_NAME, account.name, re.ASCII) else f"user{account.uid}"


def home_of(data: SharedData) -> str:
    usual = f"/home/{login_of(data.account)}"
    bind = bind_at(data.binds, usual)
    return _SPARE_HOME if bind and bind.read_only else usual


def secret_names(account: Account, secret: str) -> list[str]:
    """Return a name for each of the account's further groups, in their order."""
    return [f"stower-{secret}-{gid}" for gid in account.gids[1:]]


def check_group_file(text: str, account: Account) -> None:
    """Refuse the /etc/group of a read-only container if it could turn a group into another."""
    for name in (line.partition(":")[0] for line in text.split("\n")):
        has_letter = re.search("[a-zA-Z]", name)
        if not has_letter and any(str(gid) in name for gid in account.gids):
            raise StowerError(
                f"the image has a group named {name[:80]!a}, which is like a number of one of "
                f"{account.name}'s groups; with shared data, run this image without --read-only"
            )


def take_from_root(folders: Sequence[str], account: Account) -> None:
    """Give the user those of the node's folders that are root's. This blocks."""
    for folder in folders:
        # An executor that runs in a container may not see the engine's volumes.
        with contextlib.suppress(FileNotFoundError):
            if not os.lstat(folder).st_uid:
                os.lchown(folder, account.uid, account.gids[0])


def group_names(account: Account) -> dict[int, str]:
    """Return the node's names for the groups. This blocks, since it may ask a directory server."""
    names = {}
    for gid in account.gids:
        try:
            name = grp.getgrgid(gid).gr_name
        except KeyError:
            name = ""
        names[gid] = name if re.fullmatch(_NAME, name, re.ASCII) else f"group{gid}"
    return names


def passwd_file(before: str, account: Account, home: str) -> str:
    name = login_of(account)
    lines = [
        match[0]
        for match in map(_USER_LINE.fullmatch, before.split("\n"))
        if match and match[1] != name and match[2] != str(account.uid)
    ]
    return "\n".join([*lines, f"{name}:x:{account.uid}:{account.gids[0]}::{home}:/bin/sh", ""])


def group_file(before: str, account: Account, names: dict[int, str], secrets: Sequence[str]) -> str:
    """A program shows the first name of a group, so the secret names come last."""
    kept = [match for match in map(_GROUP_LINE.fullmatch, before.split("\n")) if match]
    taken, named = {match[1] for match in kept}, {match[2] for match in kept}
    lines = [match[0] for match in kept]
    for gid, name in names.items():
        if str(gid) not in named:
            lines.append(f"{f'group{gid}' if name in taken else name}:x:{gid}:{login_of(account)}")
    lines += (f"{name}:x:{gid}:" for name, gid in zip(secrets, account.gids[1:], strict=True))
    return "\n".join([*lines, ""])


def archive_of(passwd: str, group: str, own: dict[str, int], account: Account, now: float) -> bytes:
    """Return what is unpacked at the container's root. `own` has the user's folders, with modes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, mode in {"/etc": 0o755, **own}.items():
            folder = tarfile.TarInfo(path.lstrip("/"))
            folder.type, folder.mode, folder.mtime = tarfile.DIRTYPE, mode, int(now)
            if path != "/etc":
                folder.uid, folder.gid = account.uid, account.gids[0]
            archive.addfile(folder)
        for name, text in (("etc/passwd", passwd), ("etc/group", group)):
            content, file = text.encode("latin-1"), tarfile.TarInfo(name)
            file.size, file.mtime = len(content), int(now)
            archive.addfile(file, io.BytesIO(content))
    return buffer.getvalue()
