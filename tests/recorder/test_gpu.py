"""The CUDA path. Skipped without a GPU; one is enough."""

import pytest
import torch

from ranktrace.tensors.snapshot import take
from tests.recorder.harness import assert_clean, finish, passed, wait_for
from tests.recorder.test_core_digests import random_tensor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICE = "cuda"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_recording_never_synchronises(lab, dtype):
    plain, job = finish([lab.fork("on_device:trains_and_predicts", dtype, trace=trace) for trace in (None, "trace")])
    # In a hook, the error of a synchronisation would become a warning and a gap.
    assert job.said == plain.said and not job.warnings
    assert "result-order" in passed(assert_clean(lab.trace()))


def test_digests_are_those_of_the_host():
    for seed in range(120):
        tensor = random_tensor(seed)
        taken = take(tensor.to(DEVICE))
        wait_for(taken.ready)
        assert taken.digests().tolist() == take(tensor).digests().tolist(), seed


def test_logits_stay_on_the_device():
    logits = torch.randn(2, 256, 50257, device=DEVICE, dtype=torch.bfloat16)
    taken = take(logits)
    wait_for(taken.ready)
    assert not taken.has_array and taken.size < logits.nbytes / 100
    assert taken.digests().tolist() == take(logits.cpu()).digests().tolist()


@pytest.mark.parametrize("backend, world", [("nccl", 1), ("gloo", 2)])
def test_gathers_of_device_tensors(lab, backend, world):
    assert not any(job.warnings for job in finish(lab.ranks(world, "on_device:gathers", backend)))
    assert {"result-order", *["gather-corrupt"] * (world > 1)} <= passed(assert_clean(lab.trace()))
