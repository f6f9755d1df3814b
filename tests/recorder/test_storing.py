"""Whatever happens to the writer or its disk, a reader finds each row once, and in order."""

import errno
import pickle
import random
import shutil
import time

import polars as pl
import pytest

from ranktrace.format.arrow import build_from_rows
from ranktrace.format.events import Gap, Gradients, Probe, TokenCap
from ranktrace.runtime import writer
from ranktrace.runtime.storing import folder, store, tables
from ranktrace.runtime.storing.store import Store
from ranktrace_analyzer import RanktraceError
from ranktrace_analyzer.reading.processes import StoredProcess
from ranktrace_analyzer.reading.sources import Source
from tests.recorder.storing import NAME, Disk, column, delivery, events, flush_of, identity, opened, steps_in, update

MIB = 2**20
on_both_mounts = pytest.mark.parametrize("appends", [True, False], ids=["appending", "write-once"])


@pytest.fixture(autouse=True)
def weeks_in_a_few_steps(monkeypatch):
    monkeypatch.setattr(store, "PIECE_BYTES", 4500)
    monkeypatch.setattr(store, "MOST_ENTRIES", 2)
    monkeypatch.setattr(tables, "MOST_PARTS", 2)
    monkeypatch.setattr(folder, "GRACE_SECONDS", 0)


def new_store(path, max_size=2**30):
    return Store(str(path / NAME), max_size, max_size // 4)


def flush(own, rows):
    own.add(rows)
    own.write()
    own.tidy()


def close(own):
    own.finish()
    own.write()
    own.tidy(is_last=True)


def written(path, steps):
    own = new_store(path)
    for step in range(steps):
        flush(own, flush_of(step))
    return own


def files(path):
    return {file.name: file.stat().st_size for file in (path / NAME).iterdir()}


@on_both_mounts
def test_a_kill_at_any_file_operation_loses_only_the_flush_in_progress(tmp_path, monkeypatch, appends):
    safe, operations = 0, []

    def read_as_if_killed(operation):
        operations.append(operation)
        if safe:
            process = opened(tmp_path)
            assert steps_in(process) in (safe, safe + 1) and not process.cut

    Disk(monkeypatch, appends, read_as_if_killed)
    own = new_store(tmp_path)
    for step in range(16):
        flush(own, flush_of(step))
        safe += 1
    close(own)
    assert steps_in(opened(tmp_path)) == 16 and opened(tmp_path).extent.pieces > 3
    assert "delete" in operations and not [name for name in files(tmp_path) if "journal" in name]
    assert appends == all(name.endswith(".arrow") for name in files(tmp_path))


@on_both_mounts
@pytest.mark.parametrize("seed", range(3))
def test_errors_that_pass_lose_nothing(tmp_path, monkeypatch, appends, seed):
    rng = random.Random(seed)

    def fail_often(operation):
        if rng.random() < 0.08:
            raise OSError(rng.choice([errno.EIO, errno.ENOSPC]), "it failed")

    own, failures = written(tmp_path, 1), 0
    disk = Disk(monkeypatch, appends, fail_often)
    for step in range(1, 40):
        try:
            flush(own, flush_of(step))
        except OSError:
            failures += 1
            assert steps_in(opened(tmp_path)) <= step + 1
        else:
            assert steps_in(opened(tmp_path)) == step + 1
    disk.before = lambda operation: None
    close(own)
    assert steps_in(opened(tmp_path)) == 40 and failures > 5
    assert not appends or pl.read_ipc(tmp_path / NAME / "updates.arrow")["step"].to_list() == list(range(40))


@on_both_mounts
def test_a_reader_keeps_its_rows_while_the_job_compacts_them(tmp_path, monkeypatch, appends):
    Disk(monkeypatch, appends)
    own, readers, listings = new_store(tmp_path), [], []
    for step in range(30):
        flush(own, flush_of(step))
        readers.append(opened(tmp_path))
        listings.append(Source(tmp_path))
    close(own)
    for count, (reader, listing) in enumerate(zip(readers, listings), 1):
        again = StoredProcess(Source(tmp_path, only=NAME), NAME, pickle.loads(pickle.dumps(reader.extent)))
        assert steps_in(reader) == steps_in(again) == count
        assert steps_in(StoredProcess(listing, NAME)) >= count


@on_both_mounts
def test_a_later_opening_reads_only_the_later_events(tmp_path, monkeypatch, appends):
    Disk(monkeypatch, appends)
    own, source = written(tmp_path, 12), None
    for step in range(12, 24):
        flush(own, flush_of(step))
        source = Source(tmp_path, earlier=source)
        assert steps_in(StoredProcess(source, NAME)) == step + 1
    for step in range(24, 30):
        flush(own, flush_of(step))
    source = Source(tmp_path, earlier=source)
    assert StoredProcess(source, NAME).last_step == 29
    assert all(span.start or "journal" in span.path for span in source.piece_sizes)


@on_both_mounts
@pytest.mark.parametrize("seed", range(3))
def test_a_copy_made_while_the_job_runs_has_all_that_was_there_when_it_began(tmp_path, monkeypatch, appends, seed):
    monkeypatch.setattr(folder, "GRACE_SECONDS", 3600)
    Disk(monkeypatch, appends)
    rng = random.Random(seed)
    step = began = rng.randrange(8, 20)
    own, copy = written(tmp_path / "run", step), tmp_path / "copy" / NAME
    copy.mkdir(parents=True)
    for name in rng.sample(names := sorted(files(tmp_path / "run")), len(names)):
        shutil.copy(tmp_path / "run" / NAME / name, copy)
        flush(own, flush_of(step))
        step += 1
    assert began <= steps_in(opened(copy.parent)) <= step


def test_files_stay_few_where_they_cannot_be_appended_to(tmp_path, monkeypatch):
    Disk(monkeypatch, appends=False)
    written(tmp_path, 120).tidy(is_last=True)
    assert len(files(tmp_path)) <= 4 * (1 + tables.MOST_PARTS) + store.MOST_ENTRIES
    assert steps_in(opened(tmp_path)) == 120


def test_a_slow_disk_is_flushed_to_less_often(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0.001)
    monkeypatch.setattr(store, "PIECE_BYTES", MIB)
    monkeypatch.setattr(store, "MOST_ENTRIES", 1000)
    opens, delay = [], 0.02
    Disk(monkeypatch, before=lambda operation: operation == "open" and (opens.append(1), time.sleep(delay)))
    own, began = writer.Writer(new_store(tmp_path), lambda seconds: None, lambda: 0), time.monotonic()
    for step in range(150):
        for output in flush_of(step):
            own.put(output)
        time.sleep(0.01)
    # A busy machine makes fewer flushes, and never more. The first few come quickly.
    assert len(opens) < 18 + (time.monotonic() - began) / (delay / writer.DISK_SHARE)
    own.close()
    assert steps_in(opened(tmp_path)) == 150


@on_both_mounts
def test_polars_reads_every_file_of_a_killed_trace(tmp_path, monkeypatch, appends):
    Disk(monkeypatch, appends)
    written(tmp_path, 23).tidy(is_last=True)

    def read(file):
        return pl.read_ipc_stream(file.read_bytes().removeprefix(b"ARROW1\0\0"))

    rank = tmp_path / NAME
    parts = [read(file) for file in rank.glob("updates*")]
    entries = [data for file in rank.glob("journal-*") for data in read(file).filter(table="updates")["data"]]
    assert entries and sorted(pl.concat([*parts, *map(pl.read_ipc_stream, entries)])["step"]) == list(range(23))


@pytest.mark.parametrize("steps", range(1, 7))
def test_events_that_lost_their_last_byte_lose_their_last_event(tmp_path, steps):
    """However the last flush falls among the pieces, no empty piece follows it, whose loss would go unseen."""
    close(written(tmp_path, steps))
    file = tmp_path / NAME / "events.arrow"
    data = file.read_bytes()
    file.write_bytes(data[: data.rindex(b"\xff\xff\xff\xff\0\0\0\0") - 1])
    assert steps_in(opened(tmp_path)) < steps


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_flipped_bit_is_damage(tmp_path, is_closed):
    own, rng = written(tmp_path, 11), random.Random(0)
    if is_closed:
        close(own)
    assert is_closed or any("journal" in name for name in files(tmp_path))
    for name in files(tmp_path):
        data = (file := tmp_path / NAME / name).read_bytes()
        for at in rng.sample(range(len(data) - 6), 30):
            file.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
            with pytest.raises(RanktraceError, match=f"{name} is damaged"):
                steps_in(opened(tmp_path))
        file.write_bytes(data)


@on_both_mounts
def test_a_folder_never_passes_its_size_and_gives_up_tokens_first(tmp_path, monkeypatch, appends):
    monkeypatch.setattr(store, "PIECE_BYTES", MIB)
    monkeypatch.setattr(folder, "GRACE_SECONDS", 3600)
    sizes, own, step = [], new_store(tmp_path, MIB // 2), 0
    Disk(monkeypatch, appends, lambda operation: sizes.append(sum(files(tmp_path).values())))
    while not own.is_full:
        digests = pl.Series(range(500)).hash(step).to_numpy()
        values = build_from_rows("values", [("output", 0, step, step, "", digests)])
        flush(own, [*flush_of(step, tokens=2000), ("values", values)])
        step += 1
    close(own)
    process = opened(tmp_path)
    (cap,), (gap,) = process.all(TokenCap), process.all(Gap)
    assert 0.7 * MIB / 2 < sum(files(tmp_path).values()) <= max(sizes) <= MIB / 2
    assert 0 < cap.step < gap.first_step == steps_in(process)
    has_tokens = [tokens is not None for tokens in column(process, "sequences", "tokens")[::2]]
    assert has_tokens == [step < cap.step for step in range(gap.first_step)]


@pytest.mark.parametrize("seed", range(4))
def test_near_holds_the_rows_of_its_steps_and_few_others(tmp_path, seed):
    rng, own = random.Random(seed), new_store(tmp_path)
    ahead, late, steps = rng.choice([0, 3, 20]), rng.choice([0, 2, 15]), 150
    flush(own, [identity()])
    for now in range(-ahead, steps + late):
        rows = []
        if 0 <= (batch := now + ahead) < steps:
            rows.append(delivery(batch, max(now, 0))[0])
        if 0 <= now < steps:
            rows.append(update(now, now))
        if 0 <= (batch := now - late) < steps:
            rows.append(delivery(batch, batch)[1])
        flush(own, rows)
    process = opened(tmp_path)
    assert process.last_step == steps - 1
    for first in (0, rng.randrange(steps - 5), steps - 5):
        view = process.near(range(first, first + 5))
        for table in ("batches", "updates", "sequences"):
            held = column(view, table, "batch")
            assert set(held) >= set(range(first, first + 5)) and held == sorted(held)
            assert len(set(held)) < 35 + 3 * (ahead + late)


def test_near_holds_what_the_loss_was_given_at_the_start_of_the_pass(tmp_path):
    own = new_store(tmp_path)
    for step in range(100):
        flush(own, [*flush_of(step), events(Probe("loss", 0, step, {}))])
    batches = [event.batch for event in opened(tmp_path).near(range(70, 72)).all(Probe)]
    assert set(batches) >= {*range(16), 70, 71} and 45 not in batches and batches == sorted(set(batches))


def test_near_reads_no_other_piece(tmp_path):
    close(written(tmp_path, 100))
    data = bytearray((file := tmp_path / NAME / "updates.arrow").read_bytes())
    data[len(data) // 5] ^= 1
    file.write_bytes(data)
    view = opened(tmp_path).near(range(80, 2**62))
    assert view.last_step == 99 and 60 < view.all(Gradients)[0].step == column(view, "updates", "step")[0] <= 80
    with pytest.raises(RanktraceError, match="damaged"):
        column(opened(tmp_path), "updates", "step")
