"""Finds out whether a folder is on a file system that other hosts may share.

SQLite's write-ahead log keeps its index in shared memory, which two hosts cannot share. Its
rollback journal needs only file locks, and so does the pid file that keeps a second daemon out.
"""

from pathlib import Path
from typing import NamedTuple

import psutil

_SHARED_TYPES = frozenset(
    "9p afs beegfs ceph cifs glusterfs gfs2 gpfs lustre nfs nfs4 ocfs2 panfs pvfs2 smb3 smbfs "
    "vboxsf virtiofs wekafs".split()
)
# With these types and mount options, a lock that one host takes is not seen by the others.
_TYPES_WITH_LOCAL_LOCKS = frozenset("fuse.gcsfuse fuse.rclone fuse.s3fs fuse.sshfs".split())
_OPTIONS_FOR_LOCAL_LOCKS = frozenset(
    "nolock local_lock=all local_lock=flock local_lock=posix nobrl localflock localflocks "
    "noflock".split()
)


class FileSystem(NamedTuple):
    type: str
    options: frozenset[str]

    @property
    def is_shared(self) -> bool:
        """Any file system in user space counts, since its type does not say where its data is."""
        return self.type in _SHARED_TYPES or self.type.partition(".")[0] == "fuse"

    def hazard(self) -> str:
        """Say why no database is safe here, or return an empty string."""
        options = sorted(self.options & _OPTIONS_FOR_LOCAL_LOCKS)
        if self.is_shared and options:
            return f"it is on {self.type} with {options[0]}, where other hosts do not see its locks"
        if self.type in _TYPES_WITH_LOCAL_LOCKS:
            return f"it is on {self.type}, where other hosts do not see its locks"
        return ""


def file_system_of(path: Path) -> FileSystem:
    real_path = path.resolve()
    found = FileSystem("", frozenset())
    longest = 0
    for mount in psutil.disk_partitions(all=True):
        # Of two mounts at one place the later one is on top, as NFS is on top of its automounter.
        if real_path.is_relative_to(mount.mountpoint) and len(mount.mountpoint) >= longest:
            found = FileSystem(mount.fstype, frozenset(mount.opts.split(",")))
            longest = len(mount.mountpoint)
    return found
