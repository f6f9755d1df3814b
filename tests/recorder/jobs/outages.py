"""Jobs whose disk fails for a while, or is of an odd kind."""

import errno
import os
import sys
import threading

import torch
import torch.distributed as dist
from parts import Learner, Numbered, numbers, process_group, say, sharded

from ranktrace.runtime import state, writer
from ranktrace.runtime.storing import store

STEPS, FIRST, LAST = 60, 10, 40


def _before_writing(action):
    def hook(event, arguments):
        if event == "open" and ".arrow" in str(arguments[0]):
            action()

    sys.addaudithook(hook)


def _fail(number):
    raise OSError(number, os.strerror(number))


def passes(trouble):
    """From step FIRST to step LAST, the disk of the last rank is full or does not answer."""
    healthy = threading.Event()
    healthy.set()
    writer.CLOSE_SECONDS, writer.PATIENCE_SECONDS = 60, 0.1
    if trouble == "stall":
        _before_writing(healthy.wait)
    else:
        _before_writing(lambda: healthy.is_set() or _fail(errno.ENOSPC))
    if trouble == "long":
        store.PIECE_BYTES, writer.BACKLOG_BYTES = 1, 30_000
    with process_group() as rank:
        learner, world = Learner(), dist.get_world_size()
        for step, (x, y) in enumerate(sharded(Numbered(4 * world * STEPS)), 1):
            learner.step(x, y)
            dist.all_gather([torch.empty_like(x) for _ in range(world)], x)
            say(batch=numbers(x))
            if step == FIRST and rank == world - 1:
                state.recording.write_now(60)
                healthy.clear()
            if step == LAST:
                healthy.set()
            is_stalled = trouble == "stall" and not healthy.is_set()
            writer.WAKE_BYTES = writer.QUEUE_BYTES = 40_000 if is_stalled else 2**30
            if not is_stalled:
                state.recording.write_now(60)
                while healthy.is_set() and state.recording._writer._refusal:
                    state.recording.write_now(60)


def outgrows():
    rows = [{"input_ids": ids} for ids in torch.randint(50_000, (512, 4096))]
    model = torch.nn.Embedding(50_000, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(rows, 8):
        model(batch["input_ids"]).mean().backward()
        optimizer.step()
        state.recording.write_now(60)
