"""Jobs that meet trouble: from the disk, from a bug in the recorder, or from the way in which they end."""

import errno
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from parts import Learner, Noisy, Numbered, collate, numbers, process_group, say, sharded, wait_for
from torch.utils.data import DataLoader

from ranktrace.runtime import state, writer

NOBODY = 65534


def _write_out():
    if state.recording:
        state.recording.write_now(min(writer.PATIENCE_SECONDS, writer.CLOSE_SECONDS))


def fill_disk(folder):
    """No file may grow past the size of the events and a little more."""
    limit = (folder / "events.arrow").stat().st_size + 10_000
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))


def forbid_writing(folder):
    for file in folder.iterdir():
        file.chmod(0o444)
    folder.chmod(0o555)
    if os.getuid() == 0:  # root may write anything
        os.seteuid(NOBODY)


def delete_files(folder):
    for file in folder.iterdir():
        file.unlink()


def delete_folder(folder):
    shutil.rmtree(folder.parent)


def stall(folder):
    """Opening a file blocks for good, as on a dead network filesystem."""
    sys.addaudithook(lambda event, own: event == "open" and f"{folder}/" in str(own[0]) and time.sleep(10**6))
    writer.CLOSE_SECONDS = writer.PATIENCE_SECONDS = 0.3


def stall_with_full_queue(folder):
    stall(folder)
    writer.WAKE_BYTES = writer.QUEUE_BYTES = 20_000


def disk_trouble(trouble):
    writer.PATIENCE_SECONDS = writer.CLOSE_SECONDS = 60
    learner = Learner()
    for step, (x, y) in enumerate(DataLoader(Noisy(4800), 16, shuffle=True)):
        learner.step(x, y)
        if step in (2, 250):
            _write_out()
        if step == 2 and trouble:
            globals()[trouble](next(Path("trace").iterdir()))
    learner.report()


def _break(function):
    """Every second call fails."""
    module, _, name = function.rpartition(":")
    owner = __import__(f"ranktrace.{module}", fromlist=["*"])
    *holders, name = name.split(".")
    for holder in holders:
        owner = getattr(owner, holder)
    original, calls = getattr(owner, name), [0]

    def broken(*args, **kwargs):
        calls[0] += 1
        if calls[0] % 2 == 0:
            raise OSError(errno.EINVAL, "a bug")
        return original(*args, **kwargs)

    setattr(owner, name, broken)


def buggy_recorder(function):
    writer.PATIENCE_SECONDS = writer.CLOSE_SECONDS = 60
    with process_group():
        _write_out()
        if function:
            _break(function)
        learner = Learner()
        # Only a forked worker inherits the bug.
        for workers in ({}, {"num_workers": 2, "multiprocessing_context": "fork"}):
            learner.fit(DataLoader(Noisy(24), 4, shuffle=True, collate_fn=collate, **workers))
            _write_out()
        with torch.no_grad():
            for x, _ in DataLoader(Numbered(8), 4):
                dist.all_gather([torch.empty(4, 3)], scores := learner.model(x))
                torch.save(scores, f"scores-{os.getpid()}.pt")
        learner.report()


def stuck_device():
    """Stands for a GPU that never finishes one batch's copies, which are more than the queue may hold."""
    from ranktrace.capture import batches
    from ranktrace.tensors import snapshot

    class Unfinished(snapshot.Snapshot):
        def ready(self):
            return False

    take = batches.take
    for step, _ in enumerate(DataLoader(Numbered(400), 4)):
        batches.take = (lambda value, room: Unfinished((4,), "int64", writer.QUEUE_BYTES)) if step == 2 else take


def without(name):
    """Stands for a torch that lacks a name, or has it elsewhere, at the time that the hooks go in."""
    import ranktrace

    *holders, name = name.split(".")
    owner = torch
    for holder in holders:
        owner = getattr(owner, holder)
    original = getattr(owner, name)
    delattr(owner, name)
    ranktrace.start("trace")
    setattr(owner, name, original)
    if os.fork():  # ranks are often forked from the process that imported torch
        raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
    Learner().fit(DataLoader(Numbered(24), 4))


def ends_by(how):
    learner = Learner()
    for step, (x, y) in enumerate(DataLoader(Numbered(400), 4, shuffle=True)):
        learner.step(x, y)
        say(batch=numbers(x))
        if step == 9 and how == "os._exit":
            os._exit(3)
        if step == 9:
            say(waiting=True)
            wait_for(Path("go-on").exists)


def hangs():
    with process_group() as rank:
        learner = Learner()
        for step, (x, y) in enumerate(sharded(Numbered(48))):
            learner.step(x, y)
            say(batch=numbers(x))
            if (rank, step) == (1, 2):
                time.sleep(600)  # rank 1 stops here
            dist.all_gather([torch.empty_like(x), torch.empty_like(x)], x)


class Preempted(Exception):
    pass


def handler_raises():
    """The handler runs while the recorder is at work, as it sometimes must."""
    from ranktrace.capture import batches

    def handler(number, frame):
        raise Preempted

    signal.signal(signal.SIGUSR1, handler)
    take = batches.take
    batches.take = lambda value, room: signal.raise_signal(signal.SIGUSR1) or take(value, room)
    try:
        Learner().fit(DataLoader(Numbered(8), 4))
    except Preempted:
        say(preempted=True)


def forks_while_writing():
    writer.WAKE_BYTES = 0  # the writer encodes all the time
    for number, _ in enumerate(DataLoader(Numbered(64 * 60), 64)):
        if number % 4 == 0:
            if (child := os.fork()) == 0:
                list(DataLoader(Numbered(8), 4))
                os._exit(0)
            say(child=os.waitpid(child, 0)[1])


def dies_at_a_bad_token():
    """As under NCCL: the lookup does not raise, and the process is gone before the next flush."""
    rows = torch.randint(50, (96, 12))
    rows[81, 5] = 50
    model = torch.nn.Embedding(50, 8)
    for batch in DataLoader([{"input_ids": ids} for ids in rows], 4):
        try:
            model(batch["input_ids"]).sum().backward()
        except IndexError:
            os._exit(134)
