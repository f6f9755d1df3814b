"""Places a resumed run on the other's steps. With no library to number them, its own begin at 1 again."""

import numpy as np

from ranktrace.format.digest import mix
from ranktrace.format.events import StateLoaded
from ranktrace_analyzer.comparing.feed import Feed
from ranktrace_analyzer.derived.loaders.epochs import epochs
from ranktrace_analyzer.reading.run import Run


def begins_restored(run: Run) -> bool:
    """Whether it loaded training state before it trained."""
    first = next((epoch.first for epoch in epochs(run) if epoch.phase == "train"), None)
    restores = run.processes[first.rank].all(StateLoaded) if first else []
    return first is not None and any(event.time <= first.info.time for event in restores)


def _steps(feed: Feed, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each step, and a digest of its samples in any order."""
    steps, places = np.unique(feed.batches["step"].to_numpy(), return_inverse=True)
    digests = np.zeros(len(steps), np.uint64)
    np.add.at(digests, places[feed.owner], mix(keys.view(np.uint64)))
    return steps, digests


def steps_missed(resumed: Feed, other: Feed, by_digest: bool) -> int:
    """How many steps the other run took before one with the resumed run's first samples; 0 if it has none such."""
    keys = [feed.ids for feed in (resumed, other) if feed.ids is not None]
    if (len(keys) < 2 and not by_digest) or not (len(resumed.owner) and len(other.owner)):
        return 0
    keys = keys if len(keys) == 2 else [resumed.content, other.content]
    (own_steps, own), (steps, digests) = _steps(resumed, keys[0]), _steps(other, keys[1])
    shifts = steps[digests == own[0]] - own_steps[0]
    if own_steps[0] != 1 or not len(shifts):
        return 0
    # Unshuffled epochs repeat their steps. Both runs probably meant to end at the same one.
    return int(shifts[np.abs(own_steps[-1] + shifts - steps[-1]).argmin()])
