"""A large value costs little memory, never stops the recording, and does not swell the trace."""

import sys

import pytest

from tests.recorder.harness import assert_clean

MANY = 40_000_000
ODD = [[1, 35], [MANY + 1, 2 * MANY - 1]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in kilobytes")
@pytest.mark.parametrize(
    "job, samples",
    [
        ("concatenation", [[0, 17], [0, MANY // 2 - 1]]),
        ("subset_of_a_range", ODD),
        ("subset_of_a_tensor", ODD),
        ("many_datasets", [[5, 9]]),
        ("flat_saves", None),
        ("collectives", None),
        ("wide_samples", None),
        ("batches_read_ahead", None),
    ],
)
def test_memory_and_trace_stay_small(lab, job, samples):
    (bare,), (recorded,) = lab.ranks(1, "large:measured", job, trace=None), lab.ranks(1, "large:measured", job)
    assert not recorded.finish().warnings
    # pyarrow is loaded before the job begins, and takes the rest of the 200 MB that are promised.
    assert recorded.values("megabytes")[0] - bare.finish().values("megabytes")[0] < 150
    assert sum(file.stat().st_size for file in lab.folder.glob("trace/*/*")) < 2**20
    assert not lab.trace().run.doubts
    assert samples is None or lab.batches() == samples
    if job == "many_datasets":
        assert lab.batches(column="part") == [[0, 32_999]]
        assert_clean(lab.trace())
    for saved in (*lab.folder.glob("*.pt"), *lab.folder.glob("*.npy")):
        saved.unlink()


def test_a_result_that_is_recorded_in_blocks_is_judged_whole(lab):
    lab.fork("large:long_result", 3500).finish()
    assert len(lab.trace().table("values").filter(kind="result").collect()) == 4
    assert [(each.rule, each.samples) for each in lab.trace().check().faults] == [("result-order", [3498, 3499])]
