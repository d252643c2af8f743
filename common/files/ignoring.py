"""Which files of a folder an upload leaves out: by its .dockerignore, or else as git would."""

import os
import posixpath
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from stower.common.files.patterns import NO_MATCH, MatchCache, Patterns
from stower.common.text.files import open_text

_GIT = ".git"  # A repository's history is left out, unless .dockerignore has `!.git`.


class DockerRules:
    """Docker's patterns are git's, but anchored, and the last to match a path or its folders wins.

    Ask about a folder before its contents.
    """

    def __init__(self, file: Path, cache: MatchCache) -> None:
        patterns = [f"/{_GIT}", *filter(None, map(_anchored, _lines(file)))]
        self._patterns = Patterns(file, patterns, cache)
        self._matches = {"": NO_MATCH}  # The last pattern to match each folder, or one above it.
        # Each exception can bring back only paths that begin with its first, literal part.
        exceptions = (each[2:] for each in patterns if each.startswith("!"))
        self._exceptions = [re.split(r"[*?\[\\]", each)[0] for each in exceptions]

    def ignores(self, path: str, is_folder: bool) -> bool:
        last = max(self._patterns.last_match(path), self._matches[path.rpartition("/")[0]])
        if is_folder:
            self._matches[path] = last
        return last != NO_MATCH and not self._patterns.is_exception(last)

    def may_keep_below(self, folder: str) -> bool:
        prefix = f"{folder}/"
        return any(each.startswith(prefix) or prefix.startswith(each) for each in self._exceptions)


def _anchored(line: str) -> str:
    if line.startswith("#") or not (text := line.strip()):
        return ""
    path = posixpath.normpath(text.removeprefix("!").strip()).lstrip("/")
    return "" if path in ("", ".") else f"{'!' if text.startswith('!') else ''}/{path}"


class _GitFile(NamedTuple):
    folder: str  # This is the file's folder, from the top of the repository, with a final slash.
    # The library is told of every path as a file, since it misjudges `!*/` for folders.
    for_files: Patterns
    for_folders: Patterns


class GitRules:
    """Follows every .gitignore in the folder, those above it in the same repository, and the
    user's global one. A file that git tracks is kept. Ask about a folder before its contents.
    """

    def __init__(self, folder: Path, cache: MatchCache) -> None:
        self._cache = cache
        folder = folder.resolve()
        self._top = next((p for p in (folder, *folder.parents) if (p / _GIT).exists()), folder)
        self._prefix = "".join(f"{name}/" for name in folder.relative_to(self._top).parts)
        everywhere = _global_ignore_file(folder)
        self._files = {"": self._read("", (everywhere, f"{_GIT}/info/exclude", ".gitignore"))}
        # Whoever uploads a folder that the repository ignores means to send what is in it.
        if self._prefix and self._ignores(self._prefix[:-1], is_folder=True):
            self._top, self._prefix = folder, ""
            self._files = {"": self._read("", (everywhere, ".gitignore"))}
        listed = _git(folder, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
        self._tracked = set(listed.split("\0")[:-1])
        self._with_tracked = {str(each) for path in self._tracked for each in Path(path).parents}
        self._ignored_folders: set[str] = set()

    def ignores(self, path: str, is_folder: bool) -> bool:
        if path in self._tracked:
            return False
        is_in_ignored = path.rpartition("/")[0] in self._ignored_folders
        is_ignored = is_in_ignored or self._ignores(self._prefix + path, is_folder)
        if is_ignored and is_folder:
            self._ignored_folders.add(path)
        return is_ignored

    def may_keep_below(self, folder: str) -> bool:
        return folder in self._with_tracked

    def _ignores(self, path: str, is_folder: bool) -> bool:
        parent, _, name = path.rpartition("/")
        for file in self._files_for(parent):
            patterns = file.for_folders if is_folder else file.for_files
            if (index := patterns.last_match(path.removeprefix(file.folder))) != NO_MATCH:
                return not patterns.is_exception(index)
        return name == _GIT

    def _files_for(self, folder: str) -> list[_GitFile]:
        """Return the files that apply within a folder, the nearest first."""
        if folder not in self._files:
            own = self._read(f"{folder}/", (".gitignore",))
            self._files[folder] = own + self._files_for(folder.rpartition("/")[0])
        return self._files[folder]

    def _read(self, folder: str, names: tuple[str, ...]) -> list[_GitFile]:
        files = []
        for path in (self._top / folder / name for name in reversed(names)):
            if path.is_file():
                lines = _lines(path)
                for_files = [line for line in lines if not line.rstrip().endswith("/")]
                for_folders = [re.sub(r"/\s*$", "", line) for line in lines]
                both = (Patterns(path, each, self._cache) for each in (for_files, for_folders))
                files.append(_GitFile(folder, *both))
        return files


def _global_ignore_file(folder: Path) -> str:
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return _git(folder, "config", "--path", "core.excludesFile").strip() or f"{settings}/git/ignore"


def _git(folder: Path, *arguments: str) -> str:
    """Return nothing if git is not installed or fails, as it does outside a repository."""
    if not shutil.which("git"):
        return ""
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    return os.fsdecode(done.stdout)


def _lines(path: Path) -> list[str]:
    with open_text(path) as file:
        return file.read().splitlines()


def rules_of(folder: Path, cache: MatchCache) -> DockerRules | GitRules:
    file = folder / ".dockerignore"
    return DockerRules(file, cache) if file.is_file() else GitRules(folder, cache)
