"""Edits that pile up where no index or no token shows them, and samples that are objects."""

import random
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from tests.jobs.tokens import builders as b
from tests.support.recorded import faults, record
from tests.support.truth import assert_bundle_agrees


def regress(batches, step=lambda batch: batch, epochs=3):
    b.fit(nn.Linear(4, 1), batches, lambda model, batch: model(step(batch)).square().mean(), epochs)


def stored(prepare):
    data = torch.randn(40, 4)
    return b.Samples(range(40), lambda index: prepare(data[index]))


def with_buffer():
    buffer = torch.zeros(4)
    return DataLoader(stored(lambda row: buffer.copy_(row).add_(torch.randn(4))), None)


def relabelled():
    """The job itself rewrites the stored rows between epochs."""
    data = torch.randn(40, 4)
    for _ in range(3):
        regress(DataLoader(b.Samples(range(40), data.__getitem__), 4), epochs=1)
        data.add_(1)


def whole_batch(step):
    data = torch.randn(8, 4)
    regress(DataLoader(range(8), 8, collate_fn=lambda indices: data), step, epochs=4)


def posed(edit, kind=np.array, first=lambda at: [at, 1.0, 2.0, 7.0], subset=False):
    """Key points are stored by sample, and a fetch returns a copy."""

    def fetch(record):
        edit(record["pose"]["points"])
        return torch.tensor(record["pose"]["points"], dtype=torch.float32)

    people = b.Samples([{"pose": {"points": kind(first(at))}} for at in range(16)], fetch)
    regress(DataLoader(Subset(people, range(8, 16)) if subset else people, 4, shuffle=True))


def shift(points):
    points[2] += points[1]


def normalise(points):
    points[:] = (points - points.mean()) / points.std()


def refill(points):
    points[:] = np.random.rand(4)


EDITS = {
    "an array that is shifted": lambda: posed(shift),
    "a list that is shifted, in a subset": lambda: posed(shift, list, subset=True),
    "noise in the fetch": lambda: regress(DataLoader(stored(lambda row: row.add_(0.1)), 4, shuffle=True), epochs=2),
    "noise in the step": lambda: whole_batch(lambda batch: batch.mul_(0.9)),
}
LOOK_ALIKES = {
    "a copy that is shifted": lambda: posed(lambda points: shift(points.copy())),
    "points that are shuffled": lambda: posed(np.random.shuffle),
    "points that are normalised again": lambda: posed(normalise),
    "a buffer for each sample": lambda: posed(refill, first=lambda at: [0.0] * 4),
    "noise on a copy": lambda: regress(DataLoader(stored(lambda row: row.clone().add_(torch.randn(4))), 4)),
    "clamped": lambda: whole_batch(lambda batch: batch.clamp_(-0.5, 0.5)),
    "buffer": lambda: regress(with_buffer()),
    "relabelled": relabelled,
}


@pytest.mark.parametrize("name", EDITS | LOOK_ALIKES)
def test_stored_tensors(name, tmp_path):
    torch.manual_seed(0)
    trace = record(tmp_path, (EDITS | LOOK_ALIKES)[name])
    assert set(faults(trace)) == ({"sample-mutated"} if name in EDITS else set())
    assert_bundle_agrees(trace, trace.check(), tmp_path / "bundle.zip")


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("where", ["stream", "no loader"])
def test_rows_with_no_index(where, is_copied, tmp_path):
    records = [b.document(i) for i in range(12)]

    def visits():
        for row in random.Random(len(records[0])).sample(records, len(records)):
            row = list(row) if is_copied else row
            row[1:1] = [7, 8]
            yield b.whole(row)

    class Stream(IterableDataset):
        def __iter__(self):
            return visits()

    def batches():
        rows = list(visits())
        return [b.stack([row["input_ids"] for row in rows[at : at + 4]], b.PAD) for at in (0, 4, 8)]

    def job():
        if where == "stream":
            b.fit(b.llama(), DataLoader(Stream(), 4, collate_fn=b.pad), epochs=4)
        else:
            every = (batch for _ in range(4) for batch in batches())
            b.fit(b.TinyLM(), every, lambda model, ids: b.loss_on_next(model(ids), ids, ignore_index=b.PAD))

    trace = record(tmp_path, job)
    found = [each.message for each in faults(trace).values()]
    assert found == ([] if is_copied else ["12 samples grow by 2 tokens from one visit to the next"])
    assert_bundle_agrees(trace, trace.check(), tmp_path / "bundle.zip")


class Store(MutableMapping):
    def __init__(self, **tensors):
        self._mapping = tensors

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = None


class Graph:
    def __init__(self, number):
        self._store = Store(x=torch.full((2 + number % 3, 4), float(number)), edge_index=torch.zeros(2, 1).long())


OBJECTS = {"image": lambda number: {"images": [Image.new("RGB", (3, 2), (number, 0, 0))]}, "graph": Graph}


@pytest.mark.parametrize("kind", OBJECTS)
def test_objects_are_told_apart_by_their_arrays(kind, tmp_path):
    def job():
        data = b.Samples([0, 1, 2, 1], OBJECTS[kind])
        b.fit(
            nn.Linear(4, 1), DataLoader(data, 2, collate_fn=list), lambda model, _: F.relu(model(torch.ones(4))).sum()
        )

    contents = record(tmp_path, job).table("samples").collect()["content"].to_list()
    assert 0 not in contents and len(set(contents)) == 3 and contents[1] == contents[3]
