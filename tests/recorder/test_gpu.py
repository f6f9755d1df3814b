"""The CUDA path: on a GPU if there is one, and otherwise on the stand-in. One GPU is enough."""

import pytest
import torch

from tests.recorder.harness import assert_clean, faults, finish, passed
from tests.recorder.test_core_digests import random_tensor

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="the stand-in cannot show this")
needs_the_stand_in = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU cannot be held up at will")


def recorded_as_it_runs_bare(lab, *job):
    """In a hook, the error of a synchronisation would become a warning and a gap."""
    plain, recorded = finish([lab.fork(*job, trace=trace) for trace in (None, "trace")])
    assert recorded.said == plain.said and not recorded.warnings
    return recorded


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_recording_never_synchronises(lab, dtype):
    recorded_as_it_runs_bare(lab, "on_device:trains_and_predicts", dtype)
    assert {"result-order", "non-finite"} <= passed(assert_clean(lab.trace()))


def test_digests_are_those_of_the_host_and_logits_stay_on_the_device(lab):
    torch.save([random_tensor(seed) for seed in range(120)], lab.folder / "tensors.pt")
    assert lab.fork("on_device:digests", "tensors.pt", trace=None).status == 0


def test_a_large_value_takes_bounded_memory_and_sends_eight_bytes_a_row(lab):
    said = lab.fork("on_device:large_values", trace=None).finish().said
    assert len(said) == 12 and {each["sent"] for each in said} == {8}
    assert max(each["device"] for each in said) <= 64e6 and {each["pinned"] for each in said} == {32 * 2**20}


def test_values_stay_whole_when_the_ring_is_used_again(lab):
    lab.fork("on_device:goes_round_the_ring", trace=None).finish()


@needs_the_stand_in
def test_a_device_that_is_far_behind_sends_digests_of_its_outputs(lab):
    assert not lab.fork("on_device:falls_behind", "logits").finish().warnings
    report = lab.trace().check()
    assert faults(report) == {"result-order"} and not report.doubts


@needs_the_stand_in
def test_tokens_that_find_the_ring_full_leave_a_gap_and_keep_their_ids(lab):
    lab.fork("on_device:falls_behind", "tokens").finish()
    assert "device: behind" in lab.trace().run.gaps[0]
    assert sum(lab.batches(), []) == list(range(4096))


@pytest.mark.parametrize("backend, world", [pytest.param("nccl", 1, marks=needs_a_gpu), ("gloo", 2)])
def test_gathers_of_device_tensors(lab, backend, world):
    assert not any(job.warnings for job in finish(lab.ranks(world, "on_device:gathers", backend)))
    assert {"result-order", *["gather-corrupt"] * (world > 1)} <= passed(assert_clean(lab.trace()))
    gathers = lab.trace().table("collectives").filter(op="all_gather").collect()
    assert set(gathers["queued"]) == {backend == "nccl"}


def test_a_prefetching_loop_is_followed_to_each_samples_loss(lab):
    recorded_as_it_runs_bare(lab, "on_device:prefetches_and_resumes", 20)
    report = assert_clean(lab.trace())
    assert {"resume-replay", "label-shift", "mask-ignored", "loss-scale"} <= passed(report)
    assert [(each.rule, each.samples) for each in report.findings if each.samples] == [("loss-spike", [301])]


def test_a_prefetching_loop_that_resumes_one_batch_late(lab):
    lab.fork("on_device:prefetches_and_resumes", 21).finish()
    assert [(each.rule, each.samples) for each in lab.trace().check().faults] == [("resume-replay", [80, 81, 82, 83])]


def test_a_replayed_graph_is_a_call_a_backward_pass_and_a_step(lab):
    job = recorded_as_it_runs_bare(lab, "on_device:replays")
    report = lab.trace().check()
    assert [(each.rule, each.samples) for each in report.faults] == [("masked-labels", [41])]
    assert report.faults[0].where.endswith("batch 10, step 12") and not report.doubts
    assert lab.trace().table("losses").collect().sort("step")["value"].to_list()[1:] == job.values("loss")


@needs_a_gpu
@pytest.mark.parametrize("how", ["bfloat16", "scaler", "scaler checkpointed", "compiled"])
def test_mixed_precision_on_packs_is_clean(lab, how):
    recorded_as_it_runs_bare(lab, "on_device:mixed_precision", how)
    seen = {"non-finite"} | ({"loss-scale", "mask-ignored"} if how != "compiled" else set())
    assert seen | ({"pack-boundary"} if " " not in how and how != "compiled" else set()) <= passed(
        assert_clean(lab.trace())
    )


@needs_a_gpu
@pytest.mark.parametrize("how", ["ones", "ones checkpointed"])
def test_fused_attention_that_crosses_packs(lab, how):
    lab.fork("on_device:mixed_precision", how).finish()
    assert faults(lab.trace().check()) == {"pack-boundary"}


@needs_a_gpu
def test_a_bad_token_is_named_though_the_device_fails(lab):
    (job,) = lab.ranks(1, "on_device:bad_token")
    assert job.status != 0
    assert [each.samples for each in lab.trace().check().faults if each.rule == "token-out-of-range"] == [[881]]
