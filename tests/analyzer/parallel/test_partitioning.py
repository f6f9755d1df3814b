"""However the work is divided, it comes to the same."""

import gc
import random

import numpy as np
import polars as pl
import pytest

from ranktrace_analyzer import RanktraceError, Trace
from ranktrace_analyzer.derived.loaders.steps import count_steps, ranges_of
from ranktrace_analyzer.derived.samples.coverage import covered, first_unread
from ranktrace_analyzer.parallel import sizes
from ranktrace_analyzer.parallel.pieces import Piece, Pieces
from ranktrace_analyzer.parallel.scratch import FOLDER_VARIABLE
from ranktrace_analyzer.parallel.workers import Workers
from ranktrace_analyzer.reading import arrow_stream, tables
from tests.support.random_jobs import SHARINGS, everything_said, record_random_job
from traces.cases import FOLDER


def divide_finely(monkeypatch, seed, rows):
    choices = random.Random(seed)
    monkeypatch.setattr(sizes, "PIECE_ROWS", choices.randint(*rows))
    monkeypatch.setattr(sizes, "SHARE_BYTES", choices.choice((0, 0, 8000)))
    monkeypatch.setattr(sizes, "HELD_BYTES", choices.choice((0, 2000)))
    monkeypatch.setattr(sizes, "STRETCH", choices.choice((1, 4, 7)))
    monkeypatch.setattr(sizes, "MOST_PARTITIONS", choices.choice((2, 128)))
    monkeypatch.setattr(tables, "BLOCK_BYTES", 1)
    monkeypatch.setattr(arrow_stream, "CHUNK_BYTES", 1)


@pytest.mark.parametrize("seed", range(len(SHARINGS)), ids=SHARINGS)
def test_findings_do_not_depend_on_the_division(seed, tmp_path, monkeypatch):
    folder = record_random_job(tmp_path, seed)
    whole = Trace(folder).check()
    assert whole.findings
    divide_finely(monkeypatch, seed, (29, 47))
    assert everything_said(Trace(folder).check()) == everything_said(whole)


@pytest.mark.parametrize("case", ["role-overwrite", "masked-packs", "padded-gather"])
def test_nor_do_those_of_an_example(case, monkeypatch):
    whole = Trace(FOLDER / case / "broken.zip").check()
    divide_finely(monkeypatch, case, (11, 17))
    assert everything_said(Trace(FOLDER / case / "broken.zip").check()) == everything_said(whole)


def pieces_of(**columns):
    workers = Workers(2)
    return Pieces.of(workers, [Piece.whole(workers.scratch.keep(pl.DataFrame(columns)))])


@pytest.mark.parametrize("seed", range(8))
def test_a_partition_holds_all_rows_of_a_key_in_their_order(seed, monkeypatch):
    divide_finely(monkeypatch, seed, (10, 40))
    keys = np.random.default_rng(seed).zipf(1.5, 200) % 50 - 1
    texts = [None if key % 3 else f"a text that is too long to lie inline, {key}" for key in keys]
    rows = pieces_of(key=keys, at=np.arange(200), text=texts, same=np.full(200, 7, np.uint64))
    groups = list(rows.partitioned(pl.col("key")).frames())
    assert len(groups) > 1 and all(group["at"].is_sorted() for group in groups)
    assert sum(group["key"].n_unique() for group in groups) == len(set(keys))
    assert pl.concat(groups).sort("at").equals(rows.read()) and rows.read()["text"].to_list() == texts


@pytest.mark.parametrize("seed", range(12))
def test_coverage_is_that_of_a_set(seed, monkeypatch):
    divide_finely(monkeypatch, seed, (20, 60))
    choices = random.Random(seed)
    length, most = choices.randint(1, 150), choices.choice((1, 5, 1000))
    read = [choices.randrange(length + 3) for _ in range(choices.choice((5, length, 4 * length)))]
    rows = pieces_of(position=read)
    cover = covered(rows, length)
    assert (cover.distinct, cover.read.sum()) == (len(set(read)), len(set(read) & set(range(length))))
    assert cover.again.tolist() == sorted({position for position in read if read.count(position) > 1})
    assert first_unread(rows, cover, length, most).tolist() == sorted(set(range(length)) - set(read))[:most]


@pytest.mark.parametrize("seed", range(8))
def test_steps_are_counted_once_across_shares(seed):
    choices = random.Random(seed)
    shares = [choices.choices(range(-1, 30), k=choices.randint(0, 30)) for _ in range(3)]
    assert count_steps([ranges_of(pl.Series(own, dtype=pl.Int64)) for own in shares]) == len(set().union(*shares))


def test_temporary_files_go_with_the_trace(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(sizes, "HELD_BYTES", 0)
    trace = Trace(FOLDER / "padded-gather/broken.zip")
    trace.check(select="duplicate-samples")
    assert list(tmp_path.glob("*/*"))
    del trace
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_a_scratch_folder_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "absent"))
    assert Trace(FOLDER / "padded-gather/broken.zip").check().faults  # a small trace needs none
    monkeypatch.setattr(sizes, "HELD_BYTES", 0)
    with pytest.raises(RanktraceError, match=f"cannot write temporary files in .*absent.*{FOLDER_VARIABLE}"):
        Trace(FOLDER / "padded-gather/broken.zip").check()
