"""Recording changes nothing, and what it records is true. Needs only torch, so it can be run on any version."""

import sys

import pytest

from tests.recorder.harness import RUN_JOB, assert_clean, faults, finish, passed

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


def test_samples_weights_random_state_types_and_status_are_unchanged(lab):
    plain, recorded = lab.command(*RUN_JOB, "core:everything"), lab.record(*RUN_JOB, "core:everything")
    assert plain.finish(7).said == recorded.finish(7).said
    assert recorded.errors == plain.errors + "ranktrace: recording ended. Next: ranktrace check trace\n"
    run = lab.trace().run
    assert not run.doubts
    assert len(lab.batches()) == 3 * 7 + 6 + 3


def test_ranks_train_and_gather_as_they_do_unrecorded(lab):
    plain, recorded = (finish(lab.ranks(2, "core:data_parallel", trace=trace)) for trace in (None, "trace"))
    assert [job.said for job in plain] == [job.said for job in recorded]
    assert {"dropped-samples", "duplicate-samples", "gather-corrupt"} <= passed(assert_clean(lab.trace()))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="no workers"),
        pytest.param(FORKED, id="fork"),
        pytest.param(FORKED | {"persistent_workers": True}, id="persistent"),
        pytest.param(FORKED | {"in_order": False}, id="out of order"),
        pytest.param({"num_workers": 1, "multiprocessing_context": "forkserver"}, id="forkserver"),
        pytest.param({"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}, id="spawn"),
    ],
)
def test_recorded_indices_are_those_delivered(lab, options):
    job = lab.fork("core:indices", options)
    if job.status and "unexpected keyword argument 'in_order'" in job.errors:
        pytest.skip("the job's torch lacks the option")
    job.finish()
    assert lab.batches() == job.values("batch")
    assert not job.warnings
    workers = lab.trace().table("batches").collect()["worker"]
    assert set(workers) == (set(range(options.get("num_workers", 0))) or {-1})
    assert len(list((lab.folder / "trace").iterdir())) == 1, "workers write nothing"


def test_subsets_and_concatenations_lead_back_to_root_indices(lab):
    job = lab.fork("core:views").finish()
    assert lab.batches() == job.values("batch") == [[11, 29, 17], [6]]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_in_a_fetch_names_its_sample(lab, workers):
    lab.fork("core:bad_sample", workers, False).finish(1)
    (finding,) = lab.trace().check().faults
    assert (finding.rule, finding.samples) == ("crash", [9])
    assert finding.where.startswith("core.py:")


@pytest.mark.parametrize("workers", [0, 2])
def test_indices_stay_right_after_an_exception_that_the_job_caught(lab, workers):
    job = lab.fork("core:bad_sample", workers, True).finish()
    assert job.values("error")[0].endswith("a bad sample")
    assert lab.batches() == job.values("batch")
    assert "crash" not in faults(lab.trace().check())


def test_explicit_calls_record_twice_in_one_process_and_otherwise_do_nothing(lab):
    job = lab.fork("core:explicit_calls", trace=None).finish()
    assert not job.warnings
    assert {path.name for path in lab.folder.iterdir() if path.is_dir()} == {"first", "second"}
    assert lab.batches("first") == lab.batches("second")
    assert len(lab.batches("first")) == 3 + 5
    assert "result-order" in passed(assert_clean(lab.trace("first")))
    assert faults(lab.trace("second").check()) == {"result-order", "role-order"}


def test_start_knows_the_rank_of_a_process_that_has_already_joined_its_group(lab):
    finish(lab.ranks(2, "core:start_in_a_rank", trace=None))
    assert lab.trace().run.ranks == [0, 1]
    assert_clean(lab.trace())


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compile_gets_no_new_graph_break_or_recompilation(lab, fullgraph):
    plain, recorded = finish([lab.fork("core:compiled", fullgraph, trace=trace) for trace in (None, "trace")])
    assert plain.said == recorded.said
    assert (recorded.values("frames"), recorded.values("breaks")) == ([2], [0])
    assert recorded.errors == plain.errors
    assert len(lab.trace().table("calls").collect()) >= 4


def test_nothing_heavy_is_imported_before_the_job_imports_torch_and_its_sitecustomize_runs(lab):
    (lab.folder / "site").mkdir()
    (lab.folder / "site" / "sitecustomize.py").write_text("MINE = True")
    script = """
import json, sys, ranktrace, sitecustomize
ranktrace.results("nothing", [1])
heavy = {"torch", "pandas", "polars", "click", "numpy", "pyarrow", "ranktrace_analyzer"} & {*sys.modules}
ranktrace.records("chats", [[{"role": "user", "content": "before torch is imported"}]])
print(json.dumps({"heavy": sorted(heavy), "mine": sitecustomize.MINE, "on": ranktrace.state.recording is not None}))
"""
    job = lab.record(sys.executable, "-c", script, environment={"PYTHONPATH": str(lab.folder / "site")}).finish()
    assert job.said == [{"heavy": [], "mine": True, "on": True}]
