"""Writes the trace of a distributed evaluation without running one."""

import json
from collections import defaultdict

import numpy as np

from ranktrace.format.arrow import Encoder, Lists, build, build_from_rows
from ranktrace.format.digest import mix
from ranktrace.format.tables import CONTENTS_VERSION, FORMAT_VERSION
from ranktrace_analyzer import Trace

RULES = ("result-order", "result-duplicates", "result-missing", "gather-corrupt", "collective-mismatch")
USUAL = {
    "process": {"recorder": "0", "versions": {}, "contents": CONTENTS_VERSION},
    "pass": {"step": 1, "tokenizer": None, "batch_size": None, "drop_last": False, "workers": 0},
    "failure": {"step": 1},
}


def logits(samples, salt=0):
    """The digests of a model's output: one of its own for each sample."""
    return mix(np.asarray(samples, np.uint64) + np.uint64(salt + 1 << 40))


def classes(samples, count=4):
    return mix(logits(samples) % np.uint64(count))


def strided(size, ranks):
    """Each rank's samples, as DistributedSampler deals and pads them."""
    return list(np.resize(np.arange(size), size + -size % ranks).reshape(-1, ranks).T)


class Job:
    def __init__(self, folder, ranks):
        self.folder, self.ranks, self.time, self.passes = folder, ranks, 0.0, 0
        self.events, self.tables = defaultdict(list), defaultdict(lambda: defaultdict(list))
        self.numbers, self.places = defaultdict(int), {}
        for rank in range(ranks):
            facts = {"format": FORMAT_VERSION, "run": "run", "launch": "launch", "restart": 0, "started": 0.0}
            flags = {"run_named": False, "in_group": True, "child": False, "id_field": None}
            self.event(rank, "process", **facts, **flags, rank=rank, world=ranks, layout=[], missing_hooks=[])
            self.event(rank, "group", id=0, ranks=list(range(ranks)))

    def event(self, rank, kind, /, **data):
        self.time += 0.001
        self.events[rank].append((self.time, kind, json.dumps(USUAL.get(kind, {}) | data, default=int)))

    def _add(self, rank, table, rows, /, **columns):
        self.tables[rank][table].append(build(table, rows, columns))

    def _number(self, *key):
        self.numbers[key] += 1
        return self.numbers[key] - 1

    def _values(self, rank, kind, owner, name, digests):
        self._add(rank, "values", 1, kind=[kind], pass_id=-1, batch=-1, owner=owner, name=[name], digests=[digests])

    def evaluate(self, shares, batch_size=4, salt=0, stream=False, roots=None, linked=True, **channels):
        """Each rank predicts its share. `channels` maps a kind of value to a function of the samples."""
        pass_id, length = self._number("pass"), None if stream else max(map(np.max, shares)) + 1
        root_length = length if roots is None else max(roots) + 1
        for rank, share in enumerate(map(np.asarray, shares)):
            edges = np.append(np.arange(0, len(share), batch_size), len(share))
            batches, sizes = np.arange(len(edges) - 1), np.diff(edges)
            count, (batch, slot) = len(batches), np.divmod(np.arange(len(share)), batch_size)
            loader = {"loader": 0, "site": "job.py:1", "source": "loader", "chain": [], "view": None, "stream": stream}
            root = {"kind": "Points", "length": root_length, "ordinal": 0, "processed": False}
            self.event(rank, "pass", id=pass_id, phase="evaluate", length=length, roots=[root], **loader)
            self._add(
                rank,
                "batches",
                count,
                pass_id=pass_id,
                batch=batches,
                step=1,
                structure=0,
                rows=sizes,
                samples=sizes,
                shapes=["[]"] * count,
                linked=[linked] * count,
            )
            position = np.full(len(share), -1) if stream else share
            place = {"pass_id": pass_id, "batch": batch, "slot": slot, "row": slot, "part": 0, "position": position}
            sample = position if roots is None else roots[position]
            self._add(rank, "samples", len(share), **place, sample=sample, content=logits(share, 99), tag=0)
            for kind, digests in {"output": logits(share, salt), **{k: f(share) for k, f in channels.items()}}.items():
                place = {"pass_id": pass_id, "batch": batches, "owner": batches, "name": [""] * count}
                self._add(rank, "values", count, kind=[kind] * count, **place, digests=Lists(edges, digests))
            self.event(rank, "pass-end", id=pass_id, batches=len(sizes))
            self.places[rank] = (pass_id, count - 1)
        return self

    def save(self, values, rank=0, how="saved", ids=None, **columns):
        number = self._number("result", rank)
        self.event(rank, "result", id=number, name="out.npy", how=how, site="job.py:2", place=self.places[rank])
        for name, digests in {"values": values, **columns}.items():
            self._values(rank, "result", number, name, digests)
        if ids is not None:
            self._values(rank, "result", number, "ids", mix(np.asarray(ids, np.uint64)))
            self._values(rank, "result-index", number, "ids", np.asarray(ids, np.uint64))
        return self

    def call(self, rank, op="all_gather", shape=(4, 2), left="exit", slots=None, received=None, queued=False):
        """One rank's part in a collective. Rank r sends `logits([r])`."""
        number, self.time = self._number("collective", rank), self.time + 0.001
        sent = (json.dumps(shape), "float32", slots and json.dumps(slots), False, -1, 1, -1, -1, queued)
        rows = [(number, self.time, state, op, 0, "job.py:3", *sent) for state in ("enter", left) if state]
        self.tables[rank]["collectives"].append(build_from_rows("collectives", rows))
        if op == "all_gather":
            self._values(rank, "sent", number, "", logits([rank]))
        if op == "all_gather" and left == "exit":
            self._values(rank, "received", number, "", logits(range(self.ranks) if received is None else received))
        return self

    def gather(self, **options):
        for rank in range(self.ranks):
            self.call(rank, **options)
        return self

    def fail(self, rank, *signs):
        frames = [{"file": "/code/job.py", "line": 9, "function": "main", "library": False}]
        self.event(rank, "failure", how="uncaught", type="RuntimeError", signs=signs, frames=frames, place=(-1, -1))
        return self

    def trace(self, unended=(), absent=(), **options):
        for rank in sorted(set(range(self.ranks)) - set(absent)):
            (folder := self.folder / f"rank-{rank}").mkdir(parents=True, exist_ok=True)
            sizes = {table: _write(folder, table, batches) for table, batches in self.tables[rank].items()}
            last = self.events[rank][-1][0]
            end = [] if rank in unended else [(last, "end", "{}")]
            events = [*self.events[rank], *end, (last, "flush", json.dumps(sizes))]
            _write(folder, "events", [build_from_rows("events", events)])
        return Trace(self.folder, **options)

    def check(self, **options):
        report = self.trace(**options).check(select=RULES)
        assert not [result.reason for result in report.rules if result.broke]
        return report


def _write(folder, table, batches):
    encoder = Encoder(table)
    for batch in batches:
        encoder.add(batch)
    (folder / f"{table}.arrow").write_bytes(encoder.take())
    return encoder.size


def faults(report):
    return {finding.rule: finding for finding in report.faults}


def status(report, rule):
    return next(result.status for result in report.rules if result.rule == rule)
