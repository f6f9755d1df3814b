"""Stop after step 3 of an 8-step epoch, and resume.

The `reload_*` scenarios do both in one command. To do it in two, run `resume.py first DIR`, and then one of
`resume.py replay DIR`, `resume.py skip DIR` and `resume.py right DIR`.
"""

from itertools import islice

import torch
import torch.distributed as dist
from common import Learner, Points, folder, main, scenario, sharded

CHECKPOINT_STEP = 3


def start():
    return Learner(), sharded(Points(range(96)))


def train_and_save(rank, steps_lost=0):
    learner, loader = start()
    for step, (x, y) in enumerate(islice(loader, CHECKPOINT_STEP + steps_lost), 1):
        learner.step(x, y)
        if step == CHECKPOINT_STEP and rank == 0:
            state = {"model": learner.model.state_dict(), "optimizer": learner.optimizer.state_dict(), "step": step}
            torch.save(state, folder() / "checkpoint.pt")
    dist.barrier()


def load_and_finish(batches_to_skip):
    """`batches_to_skip` maps the saved step to the number of batches that are read and thrown away."""
    learner, loader = start()
    state = torch.load(folder() / "checkpoint.pt", weights_only=True)
    learner.model.load_state_dict(state["model"])
    learner.optimizer.load_state_dict(state["optimizer"])
    for x, y in islice(loader, batches_to_skip(state["step"]), None):
        learner.step(x, y)


@scenario
def first(rank):
    train_and_save(rank)


@scenario
def replay(rank):
    """Trains again on the 36 samples of steps 1-3."""
    load_and_finish(lambda step: 0)


@scenario
def skip(rank):
    """Assumes two batches a step, and never trains on the 36 samples of steps 4-6."""
    load_and_finish(lambda step: 2 * step)


@scenario
def right(rank):
    load_and_finish(lambda step: step)


@scenario
def reload_replay(rank):
    first(rank)
    replay(rank)


@scenario
def reload_skip(rank):
    first(rank)
    skip(rank)


@scenario
def reload_right(rank):
    first(rank)
    right(rank)


@scenario
def reload_redo(rank):
    train_and_save(rank, steps_lost=2)
    right(rank)


if __name__ == "__main__":
    main()
