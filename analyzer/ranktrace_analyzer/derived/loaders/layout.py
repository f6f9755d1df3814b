"""Which ranks should read different samples (replicas), and which share a model and so a batch (peers)."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from ranktrace.format.events import Mesh, Model, Slice, Team
from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading.attempts import CLAIMED_WORLD
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.reading.tables import Tables

_MODEL_PARALLEL = re.compile(r"(?:.*_)?(tp|mp|cp|sp|pp)|.*(tensor|model|context|sequence|pipe|ulysses|ring).*")
_DATA_PARALLEL = re.compile(r"dp|data|batch|replica|shard|expert|^ep$")
_SLICING = re.compile(r"(?:.*_)?(cp|sp)|.*(context|sequence|ulysses|ring).*")
_STAGES = re.compile(r"(?:.*_)?pp|.*pipe.*")
CLAIMED_RANK = ("rank", "process_index")


@dataclass(frozen=True)
class Layout:
    replica_of: dict[int, int]  # for each rank in the trace
    replicas: int
    source: str  # how this is known, to follow "according to"
    assumed: bool = False  # nothing shows for certain how the ranks work together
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


def _numbered(leaders: dict[int, int]) -> dict[int, int]:
    """Each rank's replica, from the rank that leads it."""
    numbers = {leader: number for number, leader in enumerate(sorted(set(leaders.values())))}
    return {rank: numbers[leader] for rank, leader in leaders.items()}


def _from_models(run: Run) -> Layout | None:
    models = run.all(Model)
    peers = {event.rank: min(event.peers) for event in models if event.peers}
    if len(peers) == len(run.ranks):
        size = max(len(event.peers or ()) for event in models)
        return Layout(_numbered(peers), run.world // size, "the model's mesh")
    groups = {event.rank: event.replicas for event in models if event.replicas and event.rank in event.replicas}
    if groups:
        size = max(map(len, groups.values()))
        if size == run.world or len(groups) == len(run.ranks):
            places = {rank: rank if size == run.world else groups[rank].index(rank) for rank in run.ranks}
            return Layout(places, size, "the model's DDP group")
    return None


def _from_teams(run: Run) -> Layout | None:
    teams: dict[str, dict[int, Team]] = defaultdict(dict)
    for team in run.all(Team):
        if team.rank in team.ranks:
            teams[team.role][team.rank] = team
    slices, stages = (any(len(team.ranks) > 1 for team in teams[role].values()) for role in ("slices", "stages"))
    if len(replicas := teams["replicas"]) == len(run.ranks):
        first, places = replicas[run.ranks[0]], {rank: team.ranks.index(rank) for rank, team in replicas.items()}
        return Layout(places, len(first.ranks), f"{first.library}'s groups", False, slices, stages)
    if len(teams["stages"]) < len(run.ranks):
        return None
    # Each stage may itself be split among tensor-parallel peers.
    peers = {event.rank: event.peers for event in run.all(Model) if event.peers}
    firsts = {rank: min(team.ranks) for rank, team in teams["stages"].items()}
    leaders = {rank: min(peers.get(first, [first])) for rank, first in firsts.items()}
    size = len(teams["stages"][run.ranks[0]].ranks) * max(map(len, peers.values()), default=1)
    return Layout(_numbered(leaders), max(1, run.world // size), "the pipeline's stages", False, slices, stages)


@derived
def from_slices(run: Run) -> Layout | None:
    """Peers that split every batch between them. The ranks that take first parts show how they are laid out."""
    seen: dict[int, Counter[tuple[int, bool]]] = defaultdict(Counter)
    for event in run.all(Slice):
        seen[event.rank][event.parts, event.is_first] += 1
    usual = [seen[rank].most_common(1)[0][0] for rank in sorted(seen)]  # a short last batch splits in another way
    if len(usual) < run.world or len({parts for parts, _ in usual}) > 1:
        return None
    parts, takes_first = usual[0][0], [is_first for _, is_first in usual]
    stride = takes_first.index(False) if False in takes_first else 0
    if not stride or run.world % (stride * parts) or takes_first != [not rank // stride % parts for rank in run.ranks]:
        return None
    replica_of = {rank: rank // (stride * parts) * stride + rank % stride for rank in run.ranks}
    return Layout(replica_of, run.world // parts, "the slices that the models were given", parts < run.world, True)


@derived
def broadcast_inputs(run: Tables) -> pl.DataFrame:
    """The model calls whose input was `received` in a broadcast, with its `root`."""
    calls = run.table("calls", "step", "grad", "received").filter(pl.col("received") >= 0)
    if not len(calls):
        return calls.with_columns(root=pl.lit(0, pl.Int32))
    roots = run.table("collectives", "collective", "op", "root").filter(op="broadcast")
    fed = calls.join(roots.select("rank", "root", received="collective"), ["rank", "received"], maintain_order="left")
    return fed.filter(pl.col("rank") != pl.col("root"))


def _broadcast_counts(run: Tables) -> pl.DataFrame:
    fed = broadcast_inputs(run).group_by("rank", "root").agg(pl.len(), broadcasts=pl.col("received").n_unique())
    return fed.join(run.table("calls", "step").group_by("rank").len("calls"), "rank")


@derived
def broadcast_counts(run: Run) -> pl.DataFrame:
    """By `rank` and `root`: the `len` of its `broadcast_inputs`, their distinct `broadcasts`, and all its `calls`."""
    if not run.size_of(["collectives"]):
        return pl.DataFrame()
    return pl.concat(run.summarise(_broadcast_counts, "calls", "collectives"))


def _from_broadcasts(run: Run) -> Layout | None:
    if not len(fed := broadcast_counts(run)):
        return None
    # One that is broadcast only once is a constant, and no batch, unless a window holds only that one step.
    is_batch = (pl.col("broadcasts") > 1) | ((pl.col("calls") == 1) & (run.window is not None))
    senders = dict(fed.filter(2 * pl.col("len") > pl.col("calls"), is_batch).select("rank", "root").iter_rows())
    if not {*run.ranks} <= {*senders, *senders.values()}:
        return None
    replica_of = _numbered({rank: senders.get(rank, rank) for rank in run.ranks})
    return Layout(replica_of, max(replica_of.values()) + 1, "the broadcasts that fed the models")


def _from_meshes(run: Run) -> Iterator[Layout]:
    for mesh in {(*event.names, *event.shape): event for event in run.all(Mesh)}.values():
        if math.prod(mesh.shape) != run.world or sorted(mesh.ranks) != list(range(run.world)):
            raise RanktraceError("the trace is damaged: its device mesh does not hold its ranks")
        layout = _from_dimensions(run, mesh.names, mesh.shape, mesh.ranks, "the device mesh")
        split = [name.lower() for name, size in zip(mesh.names, mesh.shape) if size > 1]
        if all(_MODEL_PARALLEL.fullmatch(name) or _DATA_PARALLEL.search(name) for name in split):
            yield layout
        elif len(mesh.shape) > 1:
            yield dataclasses.replace(layout, source="a device mesh whose names do not say what is split", assumed=True)


@derived
def known_layout(run: Run) -> Layout | None:
    """The layout that the user stated, or that a mesh, a library's groups or the models show."""
    if stated := run.stated_layout:
        if math.prod(stated.values()) != run.world and run.world > 1:
            raise RanktraceError(f"the layout has {math.prod(stated.values())} ranks, and the run has {run.world}")
        if run.world > 1:
            return _from_dimensions(run, list(stated), list(stated.values()), list(range(run.world)), "--layout")
    meshes = list(_from_meshes(run))
    found = [each for each in meshes if not each.assumed]
    if run.world > 1:
        found += filter(None, (_from_teams(run), from_slices(run), _from_broadcasts(run)))
    # Each of these may show only one of the ways in which ranks share a batch.
    found = found or list(filter(None, [_from_models(run)])) or meshes
    return min(found, key=lambda layout: (layout.replicas, layout.assumed), default=None)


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
