"""A sample with no target is found whatever its mask is called, and however large its batch is."""

import pytest
import torch

from tests.jobs.tokens import builders as b
from tests.support.recorded import faults, reason, record

MASKED = [2, 5]


def masked_by(name, dtype, masked, weight=1):
    def collate(indices):
        rows = [b.document(i) for i in indices]
        kept = [[k >= 4 and i not in masked for k in range(len(row))] for i, row in zip(indices, rows)]
        return b.pad([b.whole(row) for row in rows]) | {name: (weight * b.stack(kept, 0)).to(dtype)}

    def step(model, batch):
        losses = b.loss_on_next(model(batch["input_ids"]), batch["labels"], reduction="none")
        return b.weighted(losses, batch[name][:, 1:])

    return lambda: b.fit(b.TinyLM(), b.loader(b.ALL, collate), step)


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["loss_mask", "keep", "w", "zzz"])
def test_a_mask_under_any_name(name, dtype, tmp_path):
    assert faults(record(tmp_path / "a", masked_by(name, dtype, MASKED)))["masked-labels"].samples == MASKED
    assert reason(record(tmp_path / "b", masked_by(name, dtype, [])), "masked-labels").startswith("passed")


@pytest.mark.parametrize("masked", [[], [0, 299, 599]])
def test_a_batch_that_is_too_large_to_copy(masked, tmp_path):
    tokens = torch.randint(10, b.VOCAB, (600, 4096), generator=torch.Generator().manual_seed(0))
    labels = tokens.clone()
    labels[masked] = b.IGNORE
    rows = [{"input_ids": ids, "labels": own} for ids, own in zip(tokens, labels)]
    trace = record(tmp_path, lambda: list(b.loader(rows, batch_size=600)))
    (result,) = (report := trace.check(select="masked-labels")).rules
    assert [finding.samples for finding in report.faults] == ([masked] if masked else [])
    assert masked or (result.status, result.coverage[0].checked) == ("passed", 600)


@pytest.mark.parametrize(("name", "weight"), [("tgt_w", 0.5), ("positions", 1.0), ("scale", 2.5)])
def test_weights_whatever_their_name_suggests(name, weight, tmp_path):
    trace = record(tmp_path, masked_by(name, torch.float32, MASKED, weight))
    assert faults(trace)["masked-labels"].samples == MASKED
