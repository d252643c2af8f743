"""Folders on their way into a manifest, and archives on their way into a folder."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import tarfile
import zlib

import pytest
from docker.utils.build import exclude_paths

from stower.common.api.copying import _renamed
from stower.common.errors import StowerError
from stower.common.files import manifest, packing, snapshot, tars
from stower.common.files.manifest import CHUNK_BYTES, Entry
from stower.common.files.snapshot import ChangedError, Snapshot
from stower.common.files.unpacking import unpack
from tests.support.archives import archive_of
from tests.support.tools import run

TREE = """
a.py a.pyc .env notes.md README.md data/big.bin data/keep/small.txt logs/1.log src/a.py src/a.pyc
src/data/table.csv src/logs src/deep/er/x.tmp src/deep/er/y.py build/out/z.py .git/HEAD
""".split()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))


@pytest.fixture
def project(tmp_path):
    for name in TREE:
        path = tmp_path / "project" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return tmp_path / "project"


def uploaded(folder):
    return {entry.path for entry in Snapshot(folder).entries if entry.kind != "folder"}


@pytest.mark.parametrize(
    "patterns",
    [
        "*.pyc",
        "**/*.pyc, data",
        "data/, /logs, ./notes.md, src/../.env",
        "*.md, !README.md",
        "data, !data/keep",
        "*, !src, src/**/*.tmp",
        "*/*/er, !**/y.py",
        "src/*, !src/deep/er/y.py, ?.py, [b-d]*",
    ],
)
def test_dockerignore_leaves_out_what_dockers_own_library_does(project, patterns):
    (project / ".dockerignore").write_text("\n".join(["# comment", *patterns.split(",")]))
    (project / ".gitignore").write_text("*")
    kept = exclude_paths(str(project), [".git", *map(str.strip, patterns.split(","))])
    # That library skips a folder unless an exception begins with its name, which Docker does not.
    kept |= {"src/deep/er/y.py"} if "!**/y.py" in patterns else set()
    files = {name for name in kept if (project / name).is_file()}
    assert uploaded(project) | {".dockerignore"} == files


@pytest.mark.parametrize(
    ("top", "inner"),
    [
        ("*.pyc\ndata/\n.env", ""),
        ("/data\nlogs/\nbuild", "deep/**/*.tmp"),
        ("*.py\ndata\n!data/keep/", "!a.py\n/logs"),
        ("*\n!*/\n!*.py", "er/"),
    ],
)
@pytest.mark.parametrize("folder", [".", "src"])
def test_gitignore_leaves_out_what_git_does(project, top, inner, folder):
    shutil.rmtree(project / ".git")
    run("git", "init", project)
    (project / ".git/info/exclude").write_text("notes.md")
    (project / ".gitignore").write_text(top)
    (project / "src/.gitignore").write_text(inner)
    listing = ["ls-files", "--others", "--exclude-standard"]
    listed = run("git", "-c", "core.excludesFile=", *listing, cwd=project / folder)
    assert uploaded(project / folder) == set(listed.stdout.split())


@pytest.mark.parametrize("folder", [".", "src"])
@pytest.mark.parametrize("global_file", ["config/git/ignore", "elsewhere"])
def test_tracked_files_are_sent_and_globally_ignored_ones_are_not(project, folder, global_file):
    shutil.rmtree(project / ".git")
    run("git", "init", project)
    (project / ".gitignore").write_text("deep/\n*.csv")
    run("git", "add", "-f", "src/deep/er/y.py", "src/data/table.csv", cwd=project)
    (project.parent / "config/git").mkdir(parents=True)
    (project.parent / global_file).write_text(".env\n*.pyc")
    if global_file == "elsewhere":
        run("git", "config", "--global", "core.excludesFile", project.parent / global_file)
    listed = run("git", "ls-files", "-co", "--exclude-standard", cwd=project / folder).stdout
    assert "er/y.py" in listed and "a.pyc" not in listed
    assert uploaded(project / folder) == set(listed.split())


def test_a_folder_that_its_repository_ignores_is_sent_when_it_is_named(project):
    (project / ".gitignore").write_text("build/\nz.py")
    assert uploaded(project / "build") == {"out/z.py"}


@pytest.mark.parametrize("name", [".gitignore", ".dockerignore"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_ignore_file_as_windows_saves_it_counts_from_its_first_line(project, name, encoding):
    (project / name).write_bytes(".env\r\n\r\nlogs  \r\n".encode(encoding))
    assert {".env", "logs/1.log", ".git/HEAD"}.isdisjoint(uploaded(project))
    assert "a.py" in uploaded(project)


def digests(folder):
    found = Snapshot(folder)
    found.read_contents()
    return {entry.path: entry.chunks for entry in found.entries}


def test_only_files_that_have_changed_are_read_again_even_if_their_time_was_put_back(
    project, monkeypatch
):
    monkeypatch.setattr(snapshot, "_SETTLED_SECONDS", -1)
    before, edited = digests(project), project / "a.py"
    status = edited.stat()
    while edited.stat().st_ctime_ns == status.st_ctime_ns:
        edited.write_text("b.py")
        os.utime(edited, ns=(status.st_atime_ns, status.st_mtime_ns))
    read = []
    monkeypatch.setattr(
        snapshot, "contents_of", lambda *given: read.append(given[0]) or packing.contents_of(*given)
    )
    assert digests(project) == before | {"a.py": (manifest.digest_of(b"b.py"),)}
    assert read == [edited]


def test_a_file_that_is_saved_during_the_upload_is_not_sent_under_its_old_digest(project):
    found = Snapshot(project)
    found.read_contents()
    (project / "a.py").write_text("b.py")
    with pytest.raises(ChangedError, match=r"a\.py changes"):
        found.chunk(manifest.digest_of(b"a.py"), 4)


def described(folder):
    return [(entry, b"".join(contents)) for entry, contents in packing.files_at(folder, "")]


def test_a_tree_is_the_same_after_an_archive_and_a_manifest(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    (source / "empty").mkdir(parents=True)
    (source / ("long" * 50)).write_bytes(os.urandom(2 * CHUNK_BYTES + 1))
    (source / os.fsdecode(b"caf\xe9 \n")).write_text("")
    (source / "tool").write_text("#!/bin/sh")
    (source / "tool").chmod(0o750)
    target.mkdir()
    archive = io.BytesIO(b"".join(tars.archive_of(packing.files_at(source, ""))))
    unpack(tars.ArchiveReader(archive), target)
    assert described(target) == described(source)
    found = Snapshot(source)
    found.read_contents()
    assert manifest.decode(manifest.encode(found.entries)) == found.entries


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


@pytest.mark.parametrize(
    "files",
    [
        pytest.param({"../outside/x": "new"}, id="dots"),
        pytest.param({"a": link("../outside"), "a/x": "new"}, id="through a link of its own"),
        pytest.param({"old/x": "new"}, id="through a link that was there"),
        pytest.param({"old": {"type": tarfile.DIRTYPE, "mode": 0}}, id="a folder over that link"),
        pytest.param({"a": link("../outside/x", tarfile.LNKTYPE)}, id="a hard link"),
        pytest.param({"a": link("old/x", tarfile.LNKTYPE)}, id="a hard link through a link"),
    ],
)
def test_an_archive_cannot_reach_outside_its_target(tmp_path, files):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    target.mkdir()
    (outside / "x").write_text("old")
    (target / "old").symlink_to(outside)
    before = outside.stat().st_mode, described(outside)
    with pytest.raises(StowerError, match=r"leads out|a link or a file stands"):
        unpack(tars.ArchiveReader(io.BytesIO(archive_of(files))), target)
    assert (outside.stat().st_mode, described(outside)) == before
    assert (outside / "x").stat().st_nlink == 1


def test_a_file_replaces_a_link_and_is_never_setuid(tmp_path):
    (tmp_path / "precious").write_text("old")
    (tmp_path / "target").mkdir()
    (tmp_path / "target/x").symlink_to(tmp_path / "precious")
    unpack([(Entry("x", "file", 0o6755, 0, 3), [b"new"])], tmp_path / "target")
    assert (tmp_path / "precious").read_text() == "old"
    assert (tmp_path / "target/x").lstat().st_mode == 0o100755


def test_an_archive_that_is_cut_short_leaves_the_file_that_was_there(tmp_path):
    (tmp_path / "x").write_text("old")
    cut = io.BytesIO(archive_of({"x": "new" * 1000})[:1500])
    with pytest.raises(StowerError, match="damaged"):
        unpack(tars.ArchiveReader(cut), tmp_path)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"x": "old"}


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_a_small_archive_cannot_make_its_reader_hold_much(compress):
    def read(files):
        archive = io.BytesIO(compress(archive_of(files)))
        return sum(len(data) for _, contents in tars.ArchiveReader(archive) for data in contents)

    with pytest.raises(StowerError, match="header that is too long"):
        read({"x" * (2 << 20): ""})
    assert read({"zeros": "0" * (2 << 20)}) == 2 << 20


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_damage_in_a_compressed_archive_is_named_in_one_line(tmp_path, compress):
    data = compress(archive_of({"x": os.urandom(1 << 20).hex()}))
    for damaged in (data[:5] + bytes(2000), data[:-200_000], data[:-200_000] + bytes(9999)):
        with pytest.raises(StowerError, match=r"^the archive is damaged.*\Z"):
            unpack(tars.ArchiveReader(io.BytesIO(damaged)), tmp_path)


def test_a_download_has_only_the_name_that_was_asked_for():
    reader = tars.ArchiveReader(io.BytesIO(archive_of({".bashrc": "", "other/x": ""})))
    assert [entry.path for entry, _ in _renamed(reader, "out", "out")] == ["out", "out/x"]


@pytest.mark.parametrize(
    "data",
    [
        b"no manifest",
        zlib.compress(b"[]"),
        zlib.compress(b'{"format": 2, "entries": []}'),
        *(
            manifest.encode([entry])
            for entry in (
                Entry("../x", "file", 0, 0),
                Entry("/x", "file", 0, 0),
                Entry("x", "device", 0, 0),
                Entry("x", "hardlink", 0, 0, link="../y"),
                Entry("x", "file", 0, 0, size=1),
                Entry("x", "file", 0, 0, size=-1),
                Entry("x", "folder", 0, 0, 1, ("a",)),
                Entry("x\ud800", "file", 0, 0),
            )
        ),
    ],
)
def test_a_malformed_manifest_is_refused(data):
    with pytest.raises(StowerError, match="malformed"):
        manifest.decode(data)
