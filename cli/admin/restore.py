"""`stower restore`. The framework does the rest at its next start, by asking the nodes."""

import contextlib
import itertools
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from stower.cli.admin.state import RESTORE_TABLE, with_restore_record
from stower.cli.admin.trust import record_action
from stower.cli.base import config
from stower.cli.base.parser import Parser, checked, complain
from stower.common.api.client import chosen_dir
from stower.common.config.parsers import SQLITE, parse_store
from stower.common.config.paths import AUTHORITY, CONFIG_FILE, STORE_KEY, private_dir
from stower.common.config.settings import ClusterSettings, FrameworkSettings
from stower.common.docker.times import show_time
from stower.common.errors import StowerError
from stower.common.model.protocol import Revoke
from stower.common.model.values import replace
from stower.common.runtime.step import EpochRecord
from stower.common.stores import OfflineStore, Row, decode_all, encode
from stower.common.stores.database import salvage_rows
from stower.common.stores.encryption import StoreKey
from stower.common.stores.history_table import HistoryRow
from stower.common.stores.log_tail_table import LogTailRow
from stower.common.stores.missing import SIDE_FILES
from stower.common.stores.opening import copy_uploads, file_of, offline_store, sync_trust
from stower.common.trust import key_ring, roster
from stower.framework.core.model.images import Tag
from stower.framework.core.model.status import Status

_OfRun = TypeVar("_OfRun", HistoryRow, LogTailRow)
_MASTER = "master"
_FORMER = "former-store"  # What `--to` replaces is copied to this folder, within the one set aside.


def restore(parser: Parser, argv: list[str]) -> None:
    parser.epilog = (
        "Stop every master and framework first. What the store holds is kept in a folder in DIR. "
        "Later revocations and a later key of the authority stay. If it is cut short, run it again."
    )
    add = parser.add_argument
    add("backup", type=Path, metavar="BACKUP", help="a folder from `stower backup`")
    add("--dir", type=Path, help="the folder of the master and framework; it may be a new one")
    add(
        "--to", type=checked(parse_store), metavar="STORE", help="sqlite, or a URL (default: DIR's)"
    )
    config.add_options(parser)
    args = parser.parse(argv)
    source, folder = args.backup, chosen_dir(args.dir)
    if source.resolve() == folder.resolve():
        raise StowerError("the backup is that very folder; give --dir another")
    settings = config.Config(args, folder if (folder / CONFIG_FILE).exists() else source)
    former = config.build(ClusterSettings, settings.given("cluster")).store
    store = args.to or former
    framework = f"framework/{config.build(FrameworkSettings, settings.given('framework')).name}"
    states = _read_backup(source, [framework, _MASTER])
    _check_same_cluster(source, folder)
    folder = private_dir(folder)
    aside = _unused_folder(folder)
    with contextlib.ExitStack() as locks:
        for name in states:
            # A daemon may be running on SQLite here, whichever store is to be filled.
            for each in dict.fromkeys((SQLITE, store)):
                locks.enter_context(offline_store(each, folder, name).locked())
        _copy_missing_files(source, folder, aside)
        present = {name: _set_aside(store, folder, name, aside) for name in states}
        if former != store:
            present = {
                name: rows or _former_rows(former, folder, name, aside / _FORMER)
                for name, rows in present.items()
            }
        _keep_revocations(source, folder, present)
        if _MASTER in states:
            states[_MASTER] = _merged_master(states[_MASTER], present[_MASTER])
        if framework in states:
            states[framework] = with_present_sharing(states[framework], present[framework])
        copy_uploads(framework, (SQLITE, source), (store, folder))
        for name, rows in states.items():
            is_copied = store == SQLITE and file_of(aside, name).exists()
            _clear_files(file_of(folder, name), None if is_copied else aside / "files")
            # The backup comes first, and then what the replaced store has recorded since.
            copies = [
                offline_store(SQLITE, each, name) for each in (source, aside, aside / _FORMER)
            ]
            offline_store(store, folder, name).fill(
                rows,
                _merged((each.history() for each in copies), rows),
                _merged((each.log_tails() for each in copies), rows),
            )
    if args.to:
        config.set_in_file(folder / CONFIG_FILE, {"store": args.to})
    if (folder / AUTHORITY).exists():
        sync_trust(store, folder)
    record_action(folder, "restore", backup=str(source.absolute()))
    print(f"Restored {source} to {folder}.")
    if aside.exists():
        print(f"What was there is in {aside}.")
    print("Start the master and the framework. They ask the nodes what has happened since.")


def _unused_folder(folder: Path) -> Path:
    stem = f"replaced-{show_time(time.time())[:10]}"
    paths = (folder / f"{stem}-{number}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _read_backup(source: Path, names: list[str]) -> dict[str, list[Row]]:
    found = [name for name in names if file_of(source, name).exists()]
    states = {name: offline_store(SQLITE, source, name).rows() for name in found}
    if not states:
        raise StowerError(f"{source} is not a backup: it has no framework.db or master.db")
    for name, rows in states.items():
        if name != _MASTER and not any(table == RESTORE_TABLE for table, _, _ in rows):
            # This backup does not say when it was made. That was after its framework's start.
            epochs = decode_all(EpochRecord, _rows_of("framework", rows))
            states[name] = with_restore_record(
                rows, epochs.get("epoch", EpochRecord()).epoch / 1000
            )
    return states


def _rows_of(wanted: str, rows: list[Row]) -> Iterator[Row]:
    return (row for row in rows if row[0] == wanted)


def _check_same_cluster(source: Path, folder: Path) -> None:
    if not all((each / AUTHORITY).exists() for each in (source, folder)):
        return
    if key_ring.read(source).first_certificate != key_ring.read(folder).first_certificate:
        raise StowerError(f"{source} is a backup of another cluster than the one in {folder}")


def _copy_missing_files(source: Path, folder: Path, aside: Path) -> None:
    """The folder's own files are newer than the backup's, so they stay."""
    try:
        try:
            StoreKey.read(folder)
        except StowerError:
            (folder / STORE_KEY).rename(private_dir(aside) / STORE_KEY)
        for name in (STORE_KEY, CONFIG_FILE, "nodes.json"):
            if (source / name).exists() and not (folder / name).exists():
                shutil.copy(source / name, folder / name)
        if (source / AUTHORITY).exists() and not (folder / AUTHORITY).exists():
            draft = folder / f"{AUTHORITY}.draft"
            shutil.copytree(source / AUTHORITY, draft, dirs_exist_ok=True).rename(
                folder / AUTHORITY
            )
    except OSError as error:
        raise StowerError(f"cannot copy to {folder}: {error}") from None
    if (source / AUTHORITY).exists():
        ring = key_ring.read(source)
        if ring.version > key_ring.read(folder).version:
            key_ring.write(folder, ring)


def _set_aside(store: str, folder: Path, name: str, aside: Path) -> list[Row]:
    """Return what can still be read of the store. A whole copy of it goes to `aside`."""
    path = file_of(folder, name)
    if store != SQLITE:
        return _copy(offline_store(store, folder, name), folder, name, aside)
    if not path.exists():
        return []
    try:
        return _copy(offline_store(store, folder, name), folder, name, aside)
    except StowerError as error:
        complain(f"warning: only revocations are taken from {path}: {error}")
        return salvage_rows(path, "revocations")


def _copy(store: OfflineStore, folder: Path, name: str, target: Path) -> list[Row]:
    """Copy a store of `folder` to a SQLite file in `target`, and return its records."""
    if rows := store.rows():
        if key := StoreKey.read(folder):
            StoreKey.ensure(private_dir(target), key.secret)
        offline_store(SQLITE, private_dir(target), name).fill(
            rows, store.history(), store.log_tails()
        )
    return rows


def _merged(tables: Iterable[Iterator[_OfRun]], rows: list[Row]) -> Iterator[_OfRun]:
    """Yield what the tables say of the runs that go with the restored `rows`."""
    runs = {key: each.runs for key, each in decode_all(Status, _rows_of("statuses", rows)).items()}
    for table in tables:
        for row in table:
            # A restored container numbers its runs on from the backup. A record with a higher
            # number than that of its next run would be taken for its last.
            if row.id not in runs or row.number <= runs[row.id] + 1:
                yield row


def _former_rows(store: str, folder: Path, name: str, target: Path) -> list[Row]:
    """Return the records of the store that `--to` replaces, if that can still be read."""
    try:
        return _copy(offline_store(store, folder, name), folder, name, target)
    except StowerError as error:
        complain(f"warning: nothing is taken from the former store: {error}")
        return []


def _clear_files(database: Path, keep_in: Path | None) -> None:
    """Move a SQLite database's files to a folder, or delete them."""
    for path in (Path(f"{database}{suffix}") for suffix in ("", *SIDE_FILES)):
        try:
            if keep_in is None:
                path.unlink(missing_ok=True)
            elif path.exists():
                path.rename(private_dir(keep_in) / path.name)
        except OSError as error:
            raise StowerError(f"cannot move {path}: {error.strerror}") from None


def _keep_revocations(source: Path, folder: Path, present: dict[str, list[Row]]) -> None:
    """Put them in the roster, where the framework finds them before it serves anyone."""
    revocations: list[Revoke] = []
    for rows in present.values():
        for row in _rows_of("revocations", rows):
            with contextlib.suppress(ValueError, TypeError):  # The row may be a damaged one.
                revocations += decode_all(Revoke, [row]).values()
    if (folder / AUTHORITY).exists():
        roster.add(folder, roster.read(source).merged(roster.Roster.of_revocations(revocations)))


def with_present_sharing(backup: list[Row], present: list[Row]) -> list[Row]:
    """An image that its owner has stopped sharing since the backup must stay private."""
    then, now = (decode_all(Tag, _rows_of("tags", rows)) for rows in (backup, present))
    updated = {
        ("tags", name): encode(replace(tag, users=now[name].users))
        for name, tag in then.items()
        if name in now and now[name].owner == tag.owner
    }
    return [(table, key, updated.get((table, key), value)) for table, key, value in backup]


def _merged_master(backup: list[Row], present: list[Row]) -> list[Row]:
    """A master's records that can still be read are newer than the backup's, so they win.

    They name the nodes that have joined since, whose answers the framework has to wait for.
    """
    if not any(table == _MASTER for table, _, _ in present):
        return backup
    keys = {(table, key) for table, key, _ in present}
    forgotten = {key.partition("/")[0] for table, key in keys if table == "forgotten"}

    def is_still_true(table: str, key: str) -> bool:
        if table == "enrolled":
            return ("revocations", f"node/{key}") not in keys
        return not (table == "nodes" and key in forgotten)

    return [row for row in backup if row[:2] not in keys and is_still_true(*row[:2])] + present
