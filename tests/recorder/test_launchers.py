"""Launchers, nodes, restarts and resumes: which processes belong to one run."""

import json
import os
import shutil
import socket
import sys

import pytest

from ranktrace_analyzer.reading import attempts
from tests.recorder.harness import JOBS, RANKTRACE, assert_clean, assert_inconclusive, faults, finish, passed

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
RUN = str(JOBS / "run.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def assert_one_whole_run(lab, jobs, name="trace"):
    trace = lab.trace(name)
    assert (trace.recordings, len(trace.attempts), trace.run.ranks) == (1, 1, [0, 1])
    assert {"dropped-samples", "duplicate-samples"} <= passed(assert_clean(trace))
    for rank in (0, 1):
        assert lab.batches(name, rank) == [batch for job in jobs for batch in job.values(f"rank {rank}")]


def node(lab, name, rank, *job, trace="trace", master="127.0.0.1", **variables):
    """One rank of the two-node run `name`, with a recording of its own."""
    rendezvous = (lab.folder / f"rendezvous-{name}").as_uri()
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": master, "MASTER_PORT": "29500", "RENDEZVOUS": rendezvous}
    return lab.fork(*job, trace=trace, environment=shared | {"RANK": str(rank)} | variables)


def test_two_torchrun_agents_share_a_folder(lab):
    options = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    jobs = finish([lab.record(*TORCHRUN, *options, f"--node-rank={rank}", RUN, "launched:plain") for rank in (0, 1)])
    assert_one_whole_run(lab, jobs)
    assert list(lab.trace().run.statuses.values()) == [0, 0]


def test_the_folders_of_two_nodes_can_be_copied_together(lab):
    names = {"first": "127.0.0.1", "second": "localhost"}
    jobs = finish(
        [node(lab, "a", rank, "launched:plain", trace=name, master=names[name]) for rank, name in enumerate(names)]
    )
    assert "lacks rank 1" in assert_inconclusive(lab.trace("first")).doubts[0]
    for name in names:
        shutil.copytree(lab.folder / name, lab.folder / "merged", dirs_exist_ok=True)
        shutil.copytree(lab.folder / name, lab.folder / "side by side" / name)
    assert_one_whole_run(lab, jobs, "merged")
    assert_one_whole_run(lab, jobs, "side by side")


def test_runs_that_reuse_an_id_one_after_another_are_not_joined(lab, monkeypatch):
    for name, length in (("a", 24), ("b", 40)):
        finish([node(lab, name, rank, "launched:plain", length, SLURM_JOB_ID="7") for rank in (0, 1)])
    runs = [lab.trace(run=number).run for number in (1, 2)]
    assert [[event["length"] for event in run.events("pass")] for run in runs] == [[24, 24], [40, 40]]
    # With a node of each lost, only time keeps them apart. Here minutes of it are scaled down to nothing.
    by_start = [sorted((lab.folder / "trace").glob(f"rank-{rank}-*"), key=os.path.getmtime) for rank in (0, 1)]
    for folder in (by_start[1][0], by_start[0][1]):
        shutil.rmtree(folder)
    monkeypatch.setattr(attempts, "ID_SLACK_SECONDS", 0)
    assert lab.trace().recordings == 2


def test_runs_that_go_on_at_once_on_one_port_are_not_joined(lab):
    jobs = []
    for name, rank in (("a", 0), ("b", 1), ("b", 0), ("a", 1)):
        jobs.append(node(lab, name, rank, "launched:meets", f"{name}{rank}", 4, master=f"master-of-{name}"))
        assert jobs[-1].pid
    finish(jobs)
    traces = [lab.trace(run=number) for number in (1, 2)]
    assert sorted([event["length"] for event in each.run.events("pass")] for each in traces) == [[24, 24], [40, 40]]
    assert lab.trace().recordings == 2


def test_a_torchrun_restart_is_an_attempt_of_its_own(lab):
    options = ["--nproc-per-node=2", "--max-restarts=1", "--monitor-interval=0.1", f"--master-port={free_port()}"]
    lab.record(*TORCHRUN, *options, RUN, "launched:fails_once").finish()
    trace = lab.trace()
    assert (trace.recordings, [run.ranks for run in trace.attempts]) == (1, [[0, 1], [0, 1]])
    report = trace.check()
    assert [(finding.rule, finding.attempt, finding.ranks) for finding in report.faults] == [("crash", 1, [1])]
    # The first attempt finished no epoch, so only the second is vouched for.
    (result,) = (each for each in report.rules if each.rule == "dropped-samples")
    assert (result.status, len(result.coverage)) == ("skipped", 1)


def test_accelerate_launch(lab):
    pytest.importorskip("accelerate")
    # On a CPU, only --multi_gpu starts several processes without MPI.
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    job = lab.record(sys.executable, "-m", "accelerate.commands.launch", *options, RUN, "launched:accelerated")
    assert_one_whole_run(lab, [job.finish()])


def test_a_resume_is_judged_across_two_recordings(lab):
    script = str(JOBS.parents[1] / "jobs" / "resume.py")
    lab.fork("launched:scenario", script, "first", ".", trace="first").finish()
    finish([lab.fork("launched:scenario", script, way, ".", trace=way) for way in ("replay", "skip", "right")])
    assert "resume-replay" not in passed(assert_clean(lab.trace("replay")))
    assert "resume-replay" in passed(assert_clean(lab.trace("right", after=lab.folder / "first")))
    (skipped,) = lab.trace("skip", after=lab.folder / "first").check().faults
    assert (skipped.rule, skipped.count) == ("resume-replay", 36)

    check = lab.command(*RANKTRACE, "check", "replay", "--after", "first", "--format", "json").finish(1)
    (replayed,) = json.loads(check.output)["findings"]
    trained = sorted(sample for rank in range(3) for batch in lab.batches("first", rank) for sample in batch)
    assert (replayed["rule"], replayed["samples"]) == ("resume-replay", trained)
    shutil.copytree(lab.folder / "replay", lab.folder / "first", dirs_exist_ok=True)
    assert faults(lab.trace("first").check()) == {"resume-replay"}, "one folder needs no --after"


def test_a_stated_layout_tells_peers_from_replicas(lab):
    finish(lab.ranks(4, "launched:pairs_share_batches", layout=[["dp", 2], ["tp", 2]]))
    assert "peer-batch-mismatch" in passed(assert_clean(lab.trace()))
    assert "duplicate-samples" in faults(lab.trace(layout={"dp": 4}).check())
    assert "peer-batch-mismatch" in faults(lab.trace(layout={"tp": 2, "dp": 2}).check())


@pytest.mark.parametrize("own_collator", [False, True])
def test_an_id_field_shows_repeats_that_augmentation_hides(lab, own_collator):
    finish(lab.ranks(2, "launched:named_samples", own_collator, id_field="uid"))
    assert lab.batches(column="id")[1] == ["doc-4", "doc-5", "doc-6", "doc-7"]
    assert faults(lab.trace().check()) == {"duplicate-samples"}


def test_the_options_of_record_reach_the_job(lab):
    options = ["--id-field", "uid", "--layout", "dp=4,tp=2", "--run-id", "mine"]
    job = lab.record("sh", "-c", 'echo "$RANKTRACE"', options=options).finish()
    assert job.said[0].items() >= {"id_field": "uid", "run_id": "mine"}.items()
    assert job.values("layout") == [[["dp", 4], ["tp", 2]]]


def test_the_parameter_gathers_of_fsdp1_are_ignored(lab):
    plain, recorded = (finish(lab.ranks(2, "launched:fsdp1", trace=trace)) for trace in (None, "trace"))
    assert [job.said for job in plain] == [job.said for job in recorded]
    assert "duplicate-samples" in passed(assert_clean(lab.trace()))
    assert set(lab.trace().table("collectives").collect()["op"].drop_nulls()) == {"barrier"}


def test_a_location_is_never_a_console_script(lab):
    library, script = lab.folder / "site-packages" / "framework.py", lab.folder / "bin" / "framework-cli"
    texts = {
        library: "import torch\n\ndef main():\n    list(torch.utils.data.DataLoader(range(8), 4))\n",
        script: f"import sys\nsys.path.append({str(library.parent)!r})\nfrom framework import main\nmain()\n",
    }
    for path, text in texts.items():
        path.parent.mkdir()
        path.write_text(text)
    lab.record(sys.executable, str(script)).finish()
    assert [event["site"] for event in lab.trace().run.events("pass")] == ["framework.py:4"]


@pytest.mark.parametrize(
    "variables",
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_a_schedulers_tasks_are_ranks_with_no_group(lab, variables):
    places = [dict(zip(variables, (str(rank), "2"))) for rank in (0, 1)]
    jobs = finish([lab.fork("launched:infers", *variables, environment=place) for place in places])
    assert_one_whole_run(lab, jobs)


def test_a_schedulers_tasks_that_each_train_alone_are_a_sweep(lab):
    places = [{"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2"} for rank in (0, 1)]
    finish([lab.fork("launched:trains_alone", environment=place, launch="one") for place in places])
    assert [run.world for run in lab.trace().attempts] == [1, 1]
    assert_clean(lab.trace())


def test_a_launcher_with_a_pods_rank_is_no_rank(lab):
    command = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", RUN, "launched:fails_on_rank_1"]
    lab.record(*command, environment={"RANK": "0", "WORLD_SIZE": "1"}).finish(1)
    assert [run.ranks for run in lab.trace().attempts] == [[0, 1]]
    assert [(each.rule, each.ranks) for each in lab.trace().check().faults] == [("crash", [1])]


def test_nodes_may_disagree_on_the_number_of_restarts(lab):
    shared = {"WORLD_SIZE": "2", "RENDEZVOUS": (lab.folder / "rendezvous").as_uri()}
    places = [shared | {"RANK": rank, "TORCHELASTIC_RESTART_COUNT": rank} for rank in "01"]
    assert_one_whole_run(lab, finish([lab.fork("launched:plain", environment=own, launch="one") for own in places]))


@pytest.mark.parametrize("prefix", ["OMPI_", "PYTHON"])
def test_a_launcher_that_passes_on_only_its_own_variables(lab, prefix):
    remote = f'exec env -i $(env | grep -E "^({prefix}|HOME=|PYTHONPATH=)") "$@"'
    lab.record("sh", "-c", remote, "sh", sys.executable, RUN, "launched:trains_alone").finish()
    assert len(lab.batches()) == 6


def test_record_says_when_nothing_was_recorded(lab):
    assert "no process wrote a trace" in lab.record("env", "-i", sys.executable, "-c", "pass").finish().errors


@pytest.mark.parametrize("then, verdict", [("rests", "clean"), ("reads on", "inconclusive")])
def test_workers_that_are_killed_when_they_have_finished(lab, then, verdict):
    shared = {"WORLD_SIZE": "2", "RENDEZVOUS": (lab.folder / "rendezvous").as_uri()}
    job = [sys.executable, RUN, "launched:is_killed_when_done", then]
    lab.record("sh", "-c", 'RANK=0 "$@" & RANK=1 "$@"; wait', "sh", *job, environment=shared).finish()
    assert lab.trace().check().verdict == verdict


def test_pools_whose_workers_score_and_train(lab):
    lab.record(sys.executable, RUN, "launched:pools").finish()
    assert_clean(lab.trace())
    assert sorted(each["length"] for run in lab.trace().attempts for each in run.events("pass")) == [12, 16, 24]
