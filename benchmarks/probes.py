"""Measurements from inside a recorded process. Each runs in a process of its own."""

import itertools
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import ranktrace
from benchmarks.text import CHAT_TOKENIZER, conversations


def _batch():
    ids = torch.randint(3, 50_000, (8, 2048))
    return {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)}


class _Ready(torch.utils.data.Dataset):
    """Batches that cost nothing to make."""

    def __init__(self, batches):
        self.length, self.batches = 8 * batches, itertools.cycle([_batch() for _ in range(4)])

    def __len__(self):
        return self.length

    def __getitems__(self, indices):
        return next(self.batches)


def _loader(batches):
    return DataLoader(_Ready(batches), 8, collate_fn=lambda batch: batch)


def _median_microseconds(work, pause, rounds=1500):
    """Of this thread's own time."""
    spent = []
    for _ in range(rounds):
        began = time.thread_time_ns()
        work()
        spent.append(time.thread_time_ns() - began)
        if pause:
            time.sleep(pause)
    return statistics.median(spent) / 1000


def snapshot(folder):
    batches = _Ready(1).batches
    # A pause stands for a training step, and leaves the processor's caches cold.
    pauses = {"back to back": 0, "2 ms apart": 0.002}
    bare = {name: _median_microseconds(iter(_loader(2000)).__next__, pause) for name, pause in pauses.items()}
    for name, pause in pauses.items():
        copy = _median_microseconds(lambda: [tensor.clone() for tensor in next(batches).values()], pause)
        with ranktrace.start(folder):
            added = _median_microseconds(iter(_loader(2000)).__next__, pause) - bare[name]
        print(f"{added / copy:.1f}x a plain copy of an 8 x 2,048 batch ({added:.0f} us against {copy:.0f} us), {name}")


def _peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1e-6 if sys.platform == "darwin" else 1024e-6)


def memory(folder, how="written as fast as they come"):
    for _ in _loader(100):
        pass
    before, peaks = _peak_megabytes(), []
    with ranktrace.start(folder):
        for batches in (2000, 18_000):
            for _ in _loader(batches):
                pass
            peaks.append(_peak_megabytes() - before)
    print(f"{peaks[0]:.0f} MB after 2,000 batches of 8 x 2,048 and {peaks[1]:.0f} MB after 20,000, {how}")


def stalled(folder):
    # Every open of a trace file blocks for good, as on a dead network mount.
    sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(".arrow") and time.sleep(1e6))
    memory(folder, "with a stalled disk")


def size(folder):
    import transformers

    from ranktrace_analyzer import Trace
    from ranktrace_analyzer.bundling.bundle import write_bundle

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_TOKENIZER)
    model = torch.nn.Embedding(len(tokenizer), 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def collate(chats):
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    data = list(conversations())
    with ranktrace.start(folder / "trace"):
        for batch in DataLoader(data, 8, shuffle=True, collate_fn=collate):
            model(batch["input_ids"]).sum().backward()
            optimizer.step()
            time.sleep(0.01)
    trace = Trace(folder / "trace")
    tokens = trace.table("sequences").select("length").sum().collect().item()
    # The tokenizer is stored once, however long the run.
    stored = sum(size for name, size in trace.source.sizes.items() if not name.endswith("events.arrow"))
    events = sum(trace.source.sizes.values()) - stored
    print(f"trace: {stored / tokens:.2f} bytes a token over {tokens:,} tokens, plus {events / 1e6:.1f} MB of events")
    print(f"bundle: {write_bundle(trace, folder / 'bug.zip').size / len(data):.0f} bytes a sample over {len(data)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as scratch:
        globals()[sys.argv[1]](Path(scratch))
