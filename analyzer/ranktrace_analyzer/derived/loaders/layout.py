"""Which ranks should read different samples (replicas), and which share a model and so a batch (peers)."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ranktrace.format.events import Mesh, Model
from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading.run import Run, derived

_MODEL_PARALLEL = re.compile(r"(?:.*_)?(tp|mp|cp|sp|pp)|.*(tensor|model|context|sequence|pipe|ulysses|ring).*")
_SLICING = re.compile(r"(?:.*_)?(cp|sp)|.*(context|sequence|ulysses|ring).*")
_STAGES = re.compile(r"(?:.*_)?pp|.*pipe.*")
CLAIMED_WORLD, CLAIMED_RANK = ("num_replicas", "num_processes", "world_size"), ("rank", "process_index")


@dataclass(frozen=True)
class Layout:
    replica_of: dict[int, int]  # for each rank in the trace
    replicas: int
    source: str  # how this is known, to follow "according to"
    assumed: bool = False  # nothing shows how the ranks work together
    slices_sequences: bool = False  # context parallelism: peers hold slices of one row
    has_stages: bool = False  # pipeline parallelism: peers may need different fields

    def groups(self, ranks: list[int]) -> list[list[int]]:
        """These ranks, by replica."""
        found = defaultdict(list)
        for rank in ranks:
            found[self.replica_of[rank]].append(rank)
        return list(found.values())


def _from_dimensions(run: Run, names: list[str], shape: list[int], ranks: list[int], source: str) -> Layout:
    shared = [bool(_MODEL_PARALLEL.fullmatch(name.lower())) and "dp" not in name.lower() for name in names]
    replica = np.zeros(len(ranks), int)
    for coordinate, size, is_shared in zip(np.unravel_index(np.arange(len(ranks)), shape), shape, shared):
        replica = replica if is_shared else replica * size + coordinate
    split = [name.lower() for name, size in zip(names, shape) if size > 1]
    slices, stages = (any(map(pattern.fullmatch, split)) for pattern in (_SLICING, _STAGES))
    replica_of = dict(zip(ranks, replica.tolist()))
    return Layout({rank: replica_of[rank] for rank in run.ranks}, int(replica.max()) + 1, source, False, slices, stages)


def _from_models(run: Run) -> Layout | None:
    models = run.all(Model)
    peers = {event.rank: min(event.peers) for event in models if event.peers}
    if len(peers) == len(run.ranks):
        size = max(len(event.peers or ()) for event in models)
        numbers = {first: number for number, first in enumerate(sorted(set(peers.values())))}
        return Layout({rank: numbers[first] for rank, first in peers.items()}, run.world // size, "the model's mesh")
    groups = {event.rank: event.replicas for event in models if event.replicas and event.rank in event.replicas}
    if groups:
        size = max(map(len, groups.values()))
        if size == run.world or len(groups) == len(run.ranks):
            places = {rank: rank if size == run.world else groups[rank].index(rank) for rank in run.ranks}
            return Layout(places, size, "the model's DDP group")
    return None


@derived
def known_layout(run: Run) -> Layout | None:
    """The layout that the user stated, or that a mesh or a model shows."""
    if stated := run.stated_layout:
        if math.prod(stated.values()) != run.world and run.world > 1:
            raise RanktraceError(f"the layout has {math.prod(stated.values())} ranks, and the run has {run.world}")
        if run.world > 1:
            return _from_dimensions(run, list(stated), list(stated.values()), list(range(run.world)), "--layout")
    meshes = {(*event.names, *event.shape): event for event in run.all(Mesh)}.values()
    for mesh in meshes:
        if math.prod(mesh.shape) != run.world or sorted(mesh.ranks) != list(range(run.world)):
            raise RanktraceError("the trace is damaged: its device mesh does not hold its ranks")
    layouts = [_from_dimensions(run, mesh.names, mesh.shape, mesh.ranks, "the device mesh") for mesh in meshes]
    return min(layouts, key=lambda layout: layout.replicas) if layouts else _from_models(run)


@derived
def layout_of(run: Run, epoch: Epoch) -> Layout:
    if known := known_layout(run):
        return known
    claimed = {each.setting(*CLAIMED_WORLD) for each in epoch.passes.values()}
    places = {rank: each.setting(*CLAIMED_RANK) for rank, each in epoch.passes.items()}
    synced = any(event.synced for event in run.all(Model))
    replicas = claimed.pop() if len(claimed) == 1 and None not in places.values() else None
    if replicas and 0 < replicas < run.world and run.world % replicas == 0:
        return Layout({rank: places.get(rank, 0) for rank in run.ranks}, replicas, "the sampler", assumed=True)
    return Layout({rank: rank for rank in run.ranks}, run.world, "the world size", assumed=not synced and run.world > 1)


def one_rank_a_replica(run: Run, epoch: Epoch) -> list[int]:
    """The ranks of an epoch, without the peers that repeat another's batches."""
    return [group[0] for group in layout_of(run, epoch).groups(epoch.ranks)]
