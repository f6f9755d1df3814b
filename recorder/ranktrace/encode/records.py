"""What the job's thread hands to the writer about a batch. It holds the job's state as it was at that moment."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ranktrace.format.events import PassBegan, Raised, TokenFields
from ranktrace.format.tables import REMOVED, UNKNOWN_ROW
from ranktrace.runtime.recording import Recording
from ranktrace.tensors.snapshot import Snapshot

Resolved = tuple[np.ndarray, np.ndarray]  # each position's root, as a place among the roots, and its index there


class Place(NamedTuple):
    row: int
    start: int
    length: int


@dataclass
class Fetched:
    """None of the job's objects: this is pickled along with a worker's batch."""

    worker: int = -1
    count: int | None = None
    is_stacked: bool = False  # by torch's collator, into tensors that nothing else holds
    is_read: bool = False  # a collator of the job's own may hide the samples, so they were read before it
    copies: list[dict[str, Any]] | None = None  # of them, until the writer makes `contents` and `tags`
    size: int = 0  # of those
    contents: list[int] | None = None
    tags: list[int] | None = None
    ids: list[str | None] | None = None
    roles: list[str | None] | None = None
    paired: bool = False
    is_flat: bool = False  # a model that predicts tokens was given its first field, which has no batch dimension
    field: str | None = None  # the batch field in which the samples were found
    time_major: bool = False  # they were found in its columns
    places: list[Place | None] | None = None
    in_order: bool = False  # each sample has its own row, though it was not looked for
    exact: bool = False  # what the samples leave of that field is padding
    random: dict[str, tuple[int, bool]] | None = None
    is_nested: bool = False  # the sampler drew a list of indices for each pack, and these are the packs' samples
    others: list[int] | None = None  # for each sample, another row that its dataset looked up, or -1
    edited: tuple[int, str] | None = None  # a slot and a field that the fetch edited in place
    failure: Raised | None = None
    fault: tuple[str, str] | None = None  # where the recorder itself failed in a worker, and with what
    lookups: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # each sample's first and last inner row
    digested: dict[str, Snapshot] = dataclasses.field(default_factory=dict)  # large fields, by path
    failed_lookup: int | None = None  # the inner row of the next sample, which raised; -1 if it read none


class Circumstances(NamedTuple):
    """What was known of the job when a batch was delivered."""

    trains: bool
    ignore: int
    encoder_decoder: bool


@dataclass(frozen=True, eq=False)
class Source:
    """The pass that some batches came from."""

    recording: Recording
    about: PassBegan
    files: tuple[str, ...]  # of the code that makes its batches
    resolve: Callable[[np.ndarray], Resolved]


@dataclass(eq=False)
class Structure:
    """What all batches with the same containers, fields and types have in common."""

    number: int
    streams: list[TokenFields]
    class_label: str | None
    undecided: bool


@dataclass
class Blocks:
    """What the blocks of a batch that is too large to copy leave for the batch's own record."""

    structure: Structure | None = None
    token_digests: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))


@dataclass(eq=False, slots=True)
class Batch:
    source: Source
    circumstances: Circumstances
    number: int
    time: float
    step: int
    containers: dict[str, str]
    fields: dict[str, Snapshot]
    size: int
    indices: Any = None
    fetched: Fetched | None = None
    on_device: bool = False
    asked: float = 0.0  # when the job asked for it
    resolved: Resolved | None = None  # if that could not wait for the writer
    blocks: Blocks | None = None
    first_row: int | None = None  # set if this is only a block of a batch
    # The writer works these out.
    positions: np.ndarray | None = None
    shapes: str = ""
    rows: int = -1
    samples: int = -1
    real: dict[str, Any] = field(default_factory=dict)  # by token field: which positions are no padding, or None

    def sample_rows(self) -> list[int] | range:
        """The row that holds each sample."""
        fetched = self.fetched
        if fetched is not None and fetched.places:
            return [place.row if place else REMOVED for place in fetched.places]
        if self.rows == self.samples or (fetched is not None and fetched.paired):
            return range(self.samples)
        return [UNKNOWN_ROW if self.rows else REMOVED] * self.samples


def positions_of(indices: Any) -> np.ndarray | None:
    """The integers that a sampler drew; None for a stream, or for keys of another kind."""
    if indices is None or getattr(indices, "is_cuda", False):
        return None
    items = indices.tolist() if hasattr(indices, "tolist") else indices
    items = items if isinstance(items, (list, range)) else [items]
    if items and getattr(items[0], "is_cuda", False):
        return None
    try:
        positions = np.array(items, np.int64) if not items or type(items[0]) not in (str, float) else None
    except (TypeError, ValueError, OverflowError):
        return None
    return positions if positions is not None and positions.ndim == 1 else None
