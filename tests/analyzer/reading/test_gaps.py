"""Steps that could not be recorded make a run inconclusive, and are never taken for a fault."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from ranktrace.format.arrow import BARE
from ranktrace.format.events import Gap
from ranktrace_analyzer import Trace
from ranktrace_analyzer.checking.checker import check_runs
from ranktrace_analyzer.reading.processes import ProcessView
from ranktrace_analyzer.rules import built_in_rules
from tests.support.forking import record_forked

JOBS = Path(__file__).parents[2] / "jobs"


class WithOutage(ProcessView):
    """As the writer leaves it: the events are kept, and the rows of these steps are not."""

    def __init__(self, inner, steps):
        super().__init__(inner)
        self.steps, self.kinds = steps, [*inner.kinds, Gap]
        batches = pl.concat(map(pl.DataFrame, inner.chunks("batches", ["pass_id", "batch", "step"])))
        self.lost = set(batches.filter(pl.col("step").is_in(steps)).select("pass_id", "batch").rows())

    def all(self, kind):
        return [Gap("writer", "stalled", self.steps[0], self.steps[-1])] if kind is Gap else self.inner.all(kind)

    def chunks(self, table, columns, where=None):
        if not {"pass_id", "batch"} <= set(BARE[table].names):
            return self.inner.chunks(table, columns, where)

        def is_kept(chunk):
            places = zip(chunk["pass_id"].to_pylist(), chunk["batch"].to_pylist())
            return np.array([place not in self.lost for place in places], bool) & (where(chunk) if where else True)

        return self.inner.chunks(table, columns, is_kept)


def checked_with_outage(run, steps):
    troubled = run.with_processes({rank: WithOutage(own, steps) for rank, own in run.processes.items()})
    troubled.earlier, troubled.named_earlier = run.earlier, run.named_earlier
    return check_runs([troubled], list(built_in_rules().values()))


def assert_no_outage_is_a_fault(run):
    steps = run.table("batches", "step")["step"].unique().sort()
    for first in steps.gather_every(max(1, len(steps) // 6)):
        report = checked_with_outage(run, range(first, first + 3))
        assert not report.faults and report.verdict == "inconclusive", (first, report)
        assert not [result for result in report.rules if result.broke], report


@pytest.mark.parametrize("scenario", ["endless_sampler", "looping_stream"])
def test_lost_steps_do_not_make_a_second_round_look_like_duplicates(scenario, tmp_path):
    assert_no_outage_is_a_fault(Trace(record_forked(JOBS / "look_alikes.py", [scenario], tmp_path)).run)


def test_lost_steps_are_not_samples_that_a_resume_skipped(tmp_path):
    traces = []
    for scenario in ("first", "right"):
        (tmp_path / scenario).mkdir()
        traces.append(record_forked(JOBS / "resume.py", [scenario, str(tmp_path)], tmp_path / scenario))
    assert_no_outage_is_a_fault(Trace(traces[1], after=traces[0]).run)
