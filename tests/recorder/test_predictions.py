"""What the recorder digests of an output must equal what it digests of the decision that a job takes from it."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from ranktrace.encode.predictions import Values  # noqa: E402
from ranktrace.tensors.columns import columns_of  # noqa: E402

DECISIONS = {
    "argmax": (40, lambda scores: scores.argmax(1)),
    "argmax as floats": (40, lambda scores: scores.argmax(1).double()),
    "softmax": (5, lambda scores: scores.softmax(1)),
    "softmax of many classes": (40, lambda scores: scores.softmax(1)),
    "positive class": (2, lambda scores: scores.softmax(1)[:, 1]),
    "sigmoid": (1, lambda scores: scores.sigmoid().squeeze(1)),
    "thresholds": (5, lambda scores: (scores.sigmoid() > 0.5).float()),
    "list": (5, lambda scores: scores.argmax(1).tolist()),
}


def views(kind, value):
    (column,) = columns_of(value)
    parts = list(column.parts)
    return {digests.tobytes() for _, _, digests in Values(kind, (0, 0), 0, "", parts).digests()}


@pytest.mark.parametrize(("width", "decide"), DECISIONS.values(), ids=DECISIONS)
def test_a_decision_shares_a_view_with_its_scores_in_their_order_only(width, decide):
    scores = torch.from_numpy(np.random.default_rng(0).normal(size=(50, width)).astype(np.float32))
    assert views("output", scores) & views("result", decide(scores))
    assert not views("output", scores) & views("result", decide(scores.flip(0)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "decide",
    [lambda x: x.softmax(1), lambda x: x.softmax(1).argmax(1), lambda x: x.sigmoid() > 0.5, lambda x: x.sigmoid()],
    ids=["softmax", "its argmax", "threshold", "sigmoid"],
)
def test_a_decision_from_16_bit_probabilities_has_ties_that_the_scores_have_not(decide, dtype):
    scores = torch.from_numpy(np.random.default_rng(0).normal(size=(2000, 10)) / 20).to(dtype)
    assert views("output", scores) & views("result", decide(scores))
    assert not views("output", scores.float()) & views("result", decide(scores))
