"""A trace that lost bytes or ranks gives its intact part, says so, and never gains a finding."""

import random
import shutil
from pathlib import Path

import polars as pl
import pytest

from ranktrace_analyzer import RanktraceError, Trace
from tests.support.forking import record_forked
from tests.support.truth import named_samples

JOBS = Path(__file__).parents[2] / "jobs"
# The ranks pause now and then, so that their files hold many pieces.
PAUSING = """
import runpy, sys, time, torch, ranktrace.runtime.writer
ranktrace.runtime.writer.FLUSH_SECONDS = 0.01
ranktrace.runtime.storing.store.PIECE_BYTES = 1
torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: time.sleep(0.01))
sys.argv.pop(0)
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""
RUNS = {
    "shards.py healthy": set(),
    "results.py right_logits": set(),
    "resume.py reload_right": set(),
    "shards.py no_sampler": {"duplicate-samples"},
}


@pytest.fixture(scope="module", params=RUNS)
def recorded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cut")
    (folder / "pausing.py").write_text(PAUSING)
    script, scenario = request.param.split()
    return record_forked(folder / "pausing.py", [str(JOBS / script), scenario], folder), RUNS[request.param]


def test_file_cut_at_any_byte(recorded, tmp_path):
    source, faults = recorded
    whole = Trace(source).table("samples").collect()
    rng, sizes = random.Random(0), set()
    for trial in range(25):
        copy = shutil.copytree(source, tmp_path / str(trial))
        for file in rng.sample(sorted(copy.glob("rank-*/*.arrow")), rng.choice([1, 1, 3])):
            data = file.read_bytes()
            # A footer holds no rows, so losing it alone loses nothing.
            file.write_bytes(data[: rng.randrange(data.rindex(b"\xff\xff\xff\xff\0\0\0\0"))])
        trace = Trace(copy)
        report, samples = trace.check(), trace.table("samples").collect()
        assert not [result for result in report.rules if result.broke], report
        assert named_samples(report).keys() <= faults and report.verdict != "clean", report
        assert any("cut short" in doubt or "lacks rank" in doubt for doubt in report.doubts)
        for rank in range(3):
            own = samples.filter(pl.col("rank") == rank)
            assert own.equals(whole.filter(pl.col("rank") == rank).head(len(own)))
        sizes.add(len(samples))
    assert len(sizes) > 3


@pytest.mark.parametrize("rank", range(3))
def test_rank_missing(recorded, rank, tmp_path):
    source, faults = recorded
    copy = shutil.copytree(source, tmp_path / "trace", ignore=shutil.ignore_patterns(f"rank-{rank}-*"))
    report = Trace(copy).check()
    assert named_samples(report).keys() == faults
    assert report.exit_code == (1 if faults else 3)
    assert f"the trace lacks rank {rank} of 3" in report.doubts
    assert "batch-schema" in {result.rule for result in report.rules if result.status == "passed"}


def test_nothing_left(recorded, tmp_path):
    copy = shutil.copytree(recorded[0], tmp_path / "trace")
    for file in copy.glob("*/events.arrow"):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(RanktraceError, match="cut short before its first event"):
        Trace(copy)
