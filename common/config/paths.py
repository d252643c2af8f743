"""Folders, lock files and Unix sockets."""

import contextlib
import fcntl
import functools
import os
import pwd
import socket
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from stower.common.errors import StowerError

_LONGEST_FOLDER = 64  # A socket's path holds about 104 bytes; this leaves room for its name.
AUTHORITY, CONFIG_FILE = "authority", "stower.toml"  # `stower init` puts these two in a folder.
STORE_KEY = "store.key"  # The secrets in the store are encrypted with the key in this file.


def default_dir() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state) / "stower"


@functools.lru_cache(1024)
def login_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def usual_engines() -> Iterator[str]:
    """Yield the addresses at which a Docker engine may be found, likeliest first."""
    if (named := os.environ.get("DOCKER_HOST", "")).startswith("unix://"):
        yield named
    yield "unix:///var/run/docker.sock"
    if runtime_dir := os.environ.get("XDG_RUNTIME_DIR"):
        yield f"unix://{runtime_dir}/docker.sock"


def private_dir(path: Path) -> Path:
    """Create a folder that only this user can enter, or restrict it if it exists."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = path.stat()
        if found.st_uid != os.getuid() or found.st_mode & stat.S_ISVTX:
            raise StowerError(f"cannot use {path}: it is shared or belongs to another user")
        if found.st_mode & 0o077 and any(path.iterdir()):
            print(f"stower: warning: only you can enter {path} from now on", file=sys.stderr)
        path.chmod(0o700)
    except FileExistsError:
        raise StowerError(f"cannot use {path}: it is not a folder") from None
    except OSError as error:
        raise StowerError(f"cannot use {path}: {error.strerror}") from None
    return path.resolve()


def write_private(path: Path, content: bytes) -> None:
    """Write a file atomically, so that only its owner can read it."""
    try:
        publish(_write_draft(path, content), path)
    except OSError as error:
        raise StowerError(f"cannot write {path}: {error.strerror}") from None


def create_private(path: Path, content: bytes) -> None:
    """Like `write_private`, but raise FileExistsError instead of replacing a file."""
    with locked_folder(path.parent):
        if path.exists():
            raise FileExistsError(path)
        write_private(path, content)


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Make processes and threads take turns at reading and then replacing a file in a folder."""
    try:
        lock = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StowerError(f"cannot write in {folder}: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def _write_draft(path: Path, content: bytes) -> Path:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return draft


def publish(draft: Path, path: Path) -> None:
    """Rename `draft` to `path`, and sync the folder so that the rename survives a crash."""
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def nameless_file() -> IO[bytes]:
    """Return an unbuffered file for a secret. It is in memory wherever Python can do that."""
    # Builds of Python for old systems, such as conda's, lack this function.
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("stower"), "w+b", buffering=0)
    import tempfile  # This module is slow to import, and is seldom needed.

    return tempfile.TemporaryFile("w+b", buffering=0)


def file_version(path: Path) -> tuple[int, int, int] | None:
    """Return something that changes when a file is written or replaced."""
    try:
        found = path.stat()
    except OSError:
        return None
    return (found.st_ino, found.st_mtime_ns, found.st_size)


def short_dir(folder: Path) -> Path:
    """Return a path to `folder` that is short enough for sockets: the folder, or a link to it."""
    name = os.fsencode(folder)
    if len(name) <= _LONGEST_FOLDER and not any(char in name for char in b"%?# "):
        return folder
    import hashlib  # This module is slow to import, and is seldom needed.

    links = Path(f"/tmp/stower-{os.getuid()}")
    if links.is_symlink():
        raise StowerError(f"cannot use {links}: it is a link")
    link = private_dir(links) / hashlib.sha256(name).hexdigest()[:16]
    try:
        link.symlink_to(folder)
    except FileExistsError:
        return link
    return link


def socket_path(address: str) -> str:
    """Return the path to bind or dial for an address such as unix:///run/x.sock."""
    path = address.removeprefix("unix://")
    if "://" in path or not path or (path == address and "/" not in path):
        raise StowerError(f"{address!r} is not a Unix socket such as unix:///path/to/name.sock")
    absolute = Path(path).expanduser().absolute()
    return str(short_dir(absolute.parent) / absolute.name)


def is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except (TimeoutError, BlockingIOError):
            return True
        except OSError:
            return False
    return True


def vacant_socket(address: str) -> str:
    """Return the path to listen at, after removing any socket that a dead process left there."""
    path = socket_path(address)
    if is_listening(path):
        raise StowerError(f"cannot listen on {address}: another process is listening there")
    if not os.path.isdir(os.path.dirname(path)):
        raise StowerError(f"cannot listen on {address}: its folder does not exist")
    if os.path.lexists(path):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise StowerError(f"cannot listen on {address}: a file that is no socket is there")
        os.unlink(path)
    return path


def hold_pid_file(path: Path, what: str) -> int:
    """Lock a file for the life of this process and write its id there. Return the descriptor."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.read(descriptor, 32).decode(errors="replace").strip()
        os.close(descriptor)
        raise StowerError(f"{what} is already running in {path.parent} (pid {holder})") from None
    os.ftruncate(descriptor, 0)
    os.write(descriptor, f"{os.getpid()}\n".encode())
    return descriptor


def pid_holder(path: Path) -> int | None:
    """Return the id of the process that has locked a pid file. An unlocked id may be reused."""
    try:
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read() or 0) or None
    except OSError:
        return None
    return None
