"""What `watch` reads and tells at each look, of a job that is stopped between looks."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import ranktrace
from ranktrace.runtime import state
from ranktrace_analyzer import Finding, Trace
from ranktrace_analyzer.watching import follow, looks
from ranktrace_analyzer.watching.follow import Watcher
from ranktrace_analyzer.watching.pulses import Pulses
from ranktrace_analyzer.watching.status import rank_states
from tests.support.written import Job

FRAMES = [{"file": "/code/job.py", "line": 7, "function": "main", "library": False}]


class Watched:
    """A watcher with a clock of its own, which gains `look_seconds` each time that it is read."""

    def __init__(self, folder, monkeypatch):
        self.now, self.look_seconds, self.windows = 100.0, 0.01, []
        monkeypatch.setattr(follow, "time", SimpleNamespace(monotonic=self._clock))
        self.watcher = Watcher(folder, False, [], {})

    def _clock(self):
        self.now += self.look_seconds
        return self.now

    def look(self, after=2.0):
        """The findings that one look tells."""
        if state.recording is not None:
            state.recording.write_now(60)
        self.now += after
        told = [each for each in self.watcher.look() if isinstance(each, Finding)]
        self.windows.append(self.watcher._trace.run.window)
        return told


@pytest.fixture
def watched(tmp_path, monkeypatch):
    return Watched(tmp_path, monkeypatch)


@pytest.fixture
def train(tmp_path):
    """Takes a step on each of some batches, while this process is recorded. The loss is the batch's mean square."""
    with ranktrace.start(tmp_path):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0)

        def train(batches, steps=None):
            for batch in itertools.islice(batches, steps):
                (0 * model(batch).sum() + batch.square().mean()).backward()
                optimizer.step()

        yield train


def rows(count):
    return 1 + torch.rand(count, 2, generator=torch.Generator().manual_seed(0)) / 100


def test_a_fault_is_told_once_and_a_look_reads_only_the_latest_steps(train, watched):
    data = rows(700)
    data[[450, 600]] = torch.nan
    batches, watched.look_seconds = iter(torch.utils.data.DataLoader(data)), 1.0
    for _ in range(2):
        train(batches, 200)
        assert not watched.look()
    train(batches, 100)
    assert not watched.look(), "it must last"
    (finding,) = watched.look()
    assert (finding.rule, finding.samples) == ("non-finite", [450]) and "step 451" in finding.message
    train(batches, 200)
    assert not watched.look() + watched.look()
    assert watched.windows[0] is None and [each.start for each in watched.windows[1:4]] == [120, 320, 320]
    whole = Trace(watched.watcher._folder)
    assert not watched.watcher.teller.remaining(whole, whole.check().faults)


def test_a_wide_look_finds_what_takes_two_long_epochs(train, watched):
    loader = torch.utils.data.DataLoader(rows(2 * looks.OVERLAP_STEPS), shuffle=True)
    told = []
    for _ in range(2):
        torch.manual_seed(0)
        batches = iter(loader)
        for _ in range(2):
            train(batches, looks.OVERLAP_STEPS)
            told += watched.look(after=0)
    assert not told
    told = watched.look() + watched.look()
    assert [finding.rule for finding in told] == ["frozen-shuffle"]


@pytest.mark.parametrize("high_steps, notes", [(1, ["loss-spike"]), (20, [])])
def test_a_jump_at_the_end_of_the_trace_is_told_only_if_it_comes_down(train, watched, high_steps, notes):
    data = rows(40)
    data[20 : 20 + high_steps] *= 5
    batches = iter(torch.utils.data.DataLoader(data))
    train(batches, 21)
    assert not watched.look() + watched.look()
    train(batches, 10)
    assert [finding.rule for finding in watched.look()] == notes


def test_a_lost_peer_is_not_told_before_its_own_exception_is_written(tmp_path, watched):
    job = Job(tmp_path, 2).evaluate([[0, 1], [2, 3]]).fail(0, "peer-lost")
    assert "died with no exception" in job.trace(unended=[0, 1]).check().faults[0].message
    assert not watched.look()
    job.fail(1).trace(unended=[0, 1])
    (finding,) = watched.look()
    assert finding.message.startswith("rank 1 failed with RuntimeError")


def test_only_a_graver_or_a_further_finding_is_told_again(tmp_path, watched):
    trace, teller = Job(tmp_path, 1).evaluate([[0, 1]]).trace(), watched.watcher.teller
    first = Finding("one row", "warning", rule="a-rule", help="do this")
    assert [teller.settled(trace, [first], now, 1) for now in (0, 2, 4)] == [[], [first], []]
    grown = Finding("two rows", "warning", rule="a-rule", help="do this to both")
    further = Finding("another cause", "warning", rule="a-rule", help="do that")
    graver = Finding("all rows", "error", rule="a-rule", help="do this")
    assert not teller.remaining(trace, [grown])
    assert teller.remaining(trace, [first, further]) == [further] and teller.remaining(trace, [graver]) == [graver]


@pytest.mark.parametrize(
    "seconds, states",
    [
        (32, "rank 2 alive, with no batch for 32 s or more, at job.py:7; ranks 0 and 1 waiting in barrier at job.py:3"),
        (4, "ranks 0-2 running"),
    ],
)
def test_a_long_wait_and_a_long_pause_are_states_and_short_ones_are_not(tmp_path, seconds, states):
    job = Job(tmp_path, 3).call(0, "barrier", left=None).call(1, "barrier", left=None)
    for rank in range(3):
        job.event(rank, "stall", seconds=seconds, frames=FRAMES)
    run, pulses = job.trace(unended=range(3)).run, Pulses(tmp_path)
    assert pulses.look() and not pulses.look()
    assert rank_states(run, pulses) == states
