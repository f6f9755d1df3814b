"""A batch with no token is found in every layout, and the same layout with tokens passes."""

from itertools import accumulate

import pytest
import torch

from tests.jobs.tokens import builders as b
from tests.support.recorded import faults, reason, record

WIDTH = 64


def joined(rows):
    return [token for row in rows for token in row]


def bounds(rows):
    return torch.tensor([0, *accumulate(map(len, rows))], dtype=torch.int32)


def padded(rows):
    return b.pad([b.whole(row) for row in rows], width=WIDTH)


def one_row(rows):
    return {"input_ids": torch.tensor([joined(rows)], dtype=torch.long), "cu_seqlens": bounds(filter(None, rows))}


def flat(rows):
    return {"input_ids": torch.tensor(joined(rows), dtype=torch.long), "cu_seqlens": bounds(filter(None, rows))}


def flat_with_other_names(rows):
    return {"stream": torch.tensor([joined(rows)], dtype=torch.long), "edges": bounds(filter(None, rows))}


def pack_of_fixed_width(rows):
    tokens = joined(rows)
    return {"input_ids": b.stack([tokens], b.PAD, width=WIDTH), "labels": b.stack([tokens], b.IGNORE, width=WIDTH)}


def with_lengths(rows):
    return {"input_ids": b.stack(rows, b.PAD, width=WIDTH), "lengths": torch.tensor(list(map(len, rows)))}


def as_a_tuple(rows):
    return b.stack(rows, b.PAD, width=WIDTH), b.stack(rows, b.IGNORE, width=WIDTH)


LAYOUTS = [padded, one_row, flat, flat_with_other_names, pack_of_fixed_width, with_lengths, as_a_tuple]


def job(layout, empty):
    def step(model, batch):
        return model(batch[0] if isinstance(batch, tuple) else next(iter(batch.values()))).sum()

    documents = [[] if i in empty else b.document(i) for i in range(12)]
    return lambda: b.fit(b.TinyLM(), b.loader(documents, layout, batch_size=3, shuffle=False), step)


@pytest.mark.parametrize("empty", [[0, 1, 2], [6, 7, 8]], ids=["first", "later"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_with_no_token(layout, empty, tmp_path):
    trace = record(tmp_path, job(layout, empty))
    for view in (trace, trace.redacted()):
        found = faults(view)["empty-pack"]
        assert (found.severity, found.count, found.samples) == ("error", 1, empty)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_layout_with_tokens(layout, tmp_path):
    assert reason(record(tmp_path, job(layout, [])), "empty-pack") == "passed: all 4 batches hold tokens"
