"""Training libraries. The hooks go in as each is imported, as they do under `ranktrace record`."""

import contextlib
import os

import pytest

from ranktrace.settings import Settings
from tests.recorder.harness import Lab, Server, assert_clean, assert_inconclusive, faults, finish, passed


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    environment = Settings(str(tmp_path_factory.mktemp("imports"))).environment(os.environ)
    modules = ("stacks", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2")
    with contextlib.closing(Server(*modules, environment=environment)) as server:
        yield server


@pytest.fixture
def lab(tmp_path, server):
    with contextlib.closing(Lab(tmp_path, lambda: server)) as lab:
        yield lab


def test_indices_of_hugging_face_datasets_are_the_users_own_rows(lab):
    job = lab.fork("stacks:dataset_rows").finish()
    assert lab.batches() == job.values("batch")
    assert not job.warnings
    run = lab.trace().run
    assert len({str(event["roots"]) for event in run.events("pass")}) == 1
    assert [event["removed"] for event in run.events("filter")] == job.values("removed")


def test_trainer_with_accumulation_and_workers_and_its_resumes(lab):
    options = {"dataloader_num_workers": 1, "save_steps": 2, "max_steps": 7}
    jobs = finish(lab.ranks(2, "stacks:trainer", options))
    assert "dropped-samples" in passed(assert_clean(lab.trace()))
    for rank, job in enumerate(jobs):
        assert lab.batches(rank=rank) == job.values("batch")
        steps = lab.trace().table("batches").filter(rank=rank).collect()["step"]
        assert steps.to_list() == job.values("step")

    def resume(name, step, **more):
        finish(lab.ranks(2, "stacks:trainer", {"save_strategy": "no", **more}, f"out/checkpoint-{step}", trace=name))
        return lab.trace(name, after=lab.folder / "trace")

    assert "resume-replay" in passed(assert_clean(resume("early", 2)))
    assert "resume-replay" in passed(assert_clean(resume("late", 6)))
    (finding,) = resume("replayed", 2, ignore_data_skip=True).check().faults
    trained = sorted(sample for job in jobs for batch in job.values("batch")[:4] for sample in batch)
    assert (finding.rule, finding.samples) == ("resume-replay", trained)


def test_the_repeated_prompts_of_grpo_raise_no_alarm(lab):
    finish(lab.ranks(2, "stacks:grpo"))
    prompts = [sample for rank in (0, 1) for batch in lab.batches(rank=rank) for sample in batch]
    assert len(prompts) >= 4 * len(set(prompts)) == 48
    # It trains on completions that the step generates, and no loader delivers.
    report = assert_inconclusive(lab.trace())
    assert "dropped-samples" in passed(report) and "the tokens that the step makes" in report.doubts[0]


@pytest.mark.parametrize("stateful", [False, True])
def test_lightning_resumed_in_the_middle_of_an_epoch(lab, stateful):
    first = lab.fork("stacks:lightning_fit", 6, stateful, trace="first").finish()
    resumed = lab.fork("stacks:lightning_fit", 12, stateful, "saved/step=4.ckpt").finish()
    before, after = (
        {sample for batch in own for sample in batch} for own in (first.values("batch")[:4], resumed.values("batch"))
    )
    report = lab.trace(after=lab.folder / "first").check()
    assert len(before & after) == (0 if stateful else 16)
    assert [finding.samples for finding in report.faults] == ([sorted(before & after)] if before & after else [])
    assert "resume-replay" in faults(report) | passed(report)


@pytest.mark.parametrize("stack, ranks", [("Trainer", 2), ("TRL", 1), ("Lightning", 1)])
def test_a_spike_and_a_nan_are_traced_to_their_samples_under_accumulation(lab, stack, ranks):
    job = "stacks:spikes_and_fails", stack
    assert not any(each.warnings for each in finish(lab.ranks(ranks, *job) if ranks > 1 else [lab.fork(*job)]))
    report = lab.trace().check(select=["non-finite", "loss-spike", "loss-scale", "mask-ignored"])
    assert [(each.rule, each.samples) for each in report.findings] == [("non-finite", [229]), ("loss-spike", [161])]
    assert passed(report) == {"loss-scale", "mask-ignored"}
