"""What is stored does not depend on when a flush fell."""

import polars as pl
import pytest

from ranktrace.runtime import state
from ranktrace.runtime.storing import store
from tests.jobs.tokens import builders as b
from tests.support.recorded import record


def mixed(indices):
    """Some batches have padding and some have none, and `keep` is all ones in some."""
    rows = [b.document(i, 10 if indices[0] % 8 else None) for i in indices]
    keep = [[k >= indices[0] % 3 for k in range(len(row))] for row in rows]
    return b.pad([b.whole(row) for row in rows]) | {"keep": b.stack(keep, 0)}


def numbered(indices):
    """The mask numbers the segments in only some batches."""
    batch = b.pad([b.whole(b.document(i)) for i in indices])
    batch["attention_mask"][:, 5:] *= 1 + (indices[0] % 8 == 4)
    return batch


def packed(indices):
    return b.flatten([b.whole(b.document(i)) for i in indices], ("position_ids", "cu_seqlens"))


def job(collate, flush_every):
    def run():
        for number, _ in enumerate(b.loader(range(48), collate, shuffle=False)):
            if flush_every and number % flush_every == 0:
                state.recording.write_now(10)

    return run


def flushes(trace):
    (path,) = trace.path.glob("*/events.arrow")
    return len(pl.read_ipc(path).filter(kind="flush"))


@pytest.mark.parametrize("collate", [mixed, numbered, packed])
def test_rows_are_the_same_however_batches_were_grouped(collate, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PIECE_BYTES", 1)  # so that each flush shows
    traces = [record(tmp_path / str(every), job(collate, every)) for every in (0, 1, 5)]
    assert len({flushes(trace) for trace in traces}) > 1
    for table, order in (("sequences", "row"), ("samples", "slot"), ("batches", "rank")):
        first, *others = (
            trace.table(table).select(pl.exclude("time", "asked")).sort("batch", order, maintain_order=True).collect()
            for trace in traces
        )
        assert len(first) and all(first.equals(other) for other in others), table
