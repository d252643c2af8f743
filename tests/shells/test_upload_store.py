"""What the store of uploads asks for, keeps and deletes."""

import contextlib

import pytest
from pytest_twisted import ensureDeferred

from stower.common.files import manifest
from stower.common.files.manifest import Entry, TooLargeError
from stower.common.stores.blobs import Shelf
from stower.common.stores.opening import blob_table, copy_uploads
from stower.common.stores.upload_store import NoSuchUploadError, UploadStore

NAME, LIMIT = "framework/stower", 100_000
A, B, C = (letter * 40_000 for letter in (b"a", b"b", b"c"))


class Clock:
    """The real reactor, with a time that the test sets."""

    def __init__(self):
        from twisted.internet import reactor

        self.callFromThread, self.now = reactor.callFromThread, 0.0

    def seconds(self):
        return self.now


class Library:
    def __init__(self, table):
        self.table, self.clock, self.in_use = table, Clock(), set()
        self.restart()

    def restart(self):
        self.store = UploadStore(self.clock, self.table, lambda _: set(self.in_use), LIMIT)

    async def send(self, *files, owner="ann"):
        """Return the upload's id, and the contents that the store asked for."""
        by_digest = {manifest.digest_of(data): data for data in files}
        entries = [Entry(v[:1].decode(), "file", 0, 0, len(v), (k,)) for k, v in by_digest.items()]
        upload = manifest.digest_of(data := manifest.encode(entries))
        asked = [by_digest[each] for each in await self.store.add_manifest(owner, data)]
        await self.store.add_chunks(owner, upload, manifest.join_chunks(asked))
        return upload, asked

    def chunks(self):
        shelf = Shelf("ann", "chunk")
        return sorted(self.table.get(shelf, self.table.sizes(shelf)).values())


@pytest.fixture(params=["sqlite", "postgresql"])
def setting(request):
    if request.param == "sqlite":
        return "sqlite"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def library(setting, tmp_path):
    with contextlib.closing(blob_table(setting, tmp_path, NAME)) as table:
        yield Library(table)


@ensureDeferred
async def test_a_user_is_asked_only_for_what_they_have_not_sent(library):
    first, _ = await library.send(A)
    library.restart()
    assert (await library.send(A, B))[1] == [B]
    with pytest.raises(NoSuchUploadError):
        await library.store.entries("bob", first)
    assert (await library.send(A, owner="bob"))[1] == [A]


@ensureDeferred
async def test_an_upload_is_not_there_until_it_has_the_very_chunks_that_it_names(library):
    data = manifest.encode([Entry("a", "file", 0, 0, len(A), (manifest.digest_of(A),))])
    await library.store.add_manifest("ann", data)
    await library.store.add_chunks("ann", manifest.digest_of(data), manifest.join_chunks([B]))
    with pytest.raises(NoSuchUploadError):
        await library.store.entries("ann", manifest.digest_of(data))


@ensureDeferred
async def test_files_go_some_time_after_their_last_use_and_shared_ones_stay(library):
    (first, _), (second, _) = await library.send(A), await library.send(A, B)
    library.in_use = {first, second}
    library.restart()
    for now, in_use, left in [
        (100, {first, second}, [A, B]),
        (159, {first}, [A, B]),
        (160, {first}, [A]),
        (220, set(), []),
    ]:
        library.clock.now, library.in_use = now, in_use
        await library.store.sweep(60)
        assert library.chunks() == left
    assert library.table.owners() == []


@ensureDeferred
async def test_a_pinned_upload_stays(library):
    upload, _ = await library.send(A)
    with library.store.pinned("ann", upload):
        await library.store.sweep(0)
    assert library.chunks() == [A]


@ensureDeferred
async def test_the_limit_counts_only_what_containers_need(library):
    with pytest.raises(TooLargeError, match=r"has 117.19 KiB.* files are a \(39.06 KiB\), b"):
        await library.send(A, B, C)
    library.in_use = {(await library.send(A, B))[0]}
    with pytest.raises(TooLargeError, match=r"remove some containers; its largest files are c"):
        await library.send(C)
    library.in_use = set()
    assert (await library.send(B, C))[1] == [C]
    assert library.chunks() == [B, C]


@ensureDeferred
async def test_a_copy_of_the_store_has_the_files_and_shows_none(library, setting, tmp_path):
    upload, _ = await library.send(A)
    (tmp_path / "copy").mkdir()
    copy_uploads(NAME, (setting, tmp_path), ("sqlite", tmp_path / "copy"))
    assert A[:64] not in (tmp_path / "copy/uploads.db").read_bytes()
    with contextlib.closing(blob_table("sqlite", tmp_path / "copy", NAME)) as table:
        copy = Library(table)
        assert [each.path for each in await copy.store.entries("ann", upload)] == ["a"]
        assert copy.chunks() == [A]
