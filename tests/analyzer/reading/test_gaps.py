import pytest

from ranktrace.format.events import Gap
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.gaps import describe_gaps


@pytest.mark.parametrize(
    "gaps, ending",
    [
        ([(0, None, None)], "on rank 0 (writer: stalled)"),
        ([(0, 5, None), (0, 5, 5)], "so step 5 could not be read in full"),
        ([(0, 5, None), (0, 5, 9), (1, 7, None), (1, 7, 12)], "so steps 5-12 could not be read in full"),
        ([(0, 5, None), (0, 5, 9), (0, 1200, None)], "so steps 5-9, steps from 1,200 on could not be read in full"),
        ([(0, step, step) for step in range(0, 60, 10)], "step 30, 2 more stretches could not be read in full"),
    ],
)
def test_lost_steps_are_named(gaps, ending):
    events = [changed(Gap("writer", "stalled", first, last), rank=rank) for rank, first, last in gaps]
    assert describe_gaps(events).endswith(ending)
