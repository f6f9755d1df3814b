"""The events of a trace: each one's keys, with their types and their privacy.

The reader refuses an event that does not fit its type, and a bundle holds only what is declared here, as it is
declared. A key in a class with `total=False` may be absent, as every new one must be.
"""

from typing import Annotated, TypedDict, TypeVar

from ranktrace.format.privacy import Privacy
from ranktrace.format.tables import LARGEST_WORLD

Value = TypeVar("Value")
Public = Annotated[Value, Privacy.PUBLIC]
Time = Annotated[Value, Privacy.TIME]
Renamed = Annotated[Value, Privacy.RENAMED]
Reduced = Annotated[Value, Privacy.REDUCED]
Private = Annotated[Value, Privacy.PRIVATE]

Count = Annotated[int, range(2**63)]
Number = Annotated[int, range(2**31)]
Rank = Annotated[int, range(LARGEST_WORLD)]
World = Annotated[int, range(1, LARGEST_WORLD + 1)]
Place = tuple[int, int]  # a pass and a batch


class _ProcessOptions(TypedDict, total=False):
    master: Private[int | None]
    keyed: Reduced[int]  # in a bundle: digests compare only with those under the same key
    redacted: Reduced[bool]  # in a bundle of format 2 or later, which does not show which values are equal


class Process(_ProcessOptions):
    """Format version, run, launch, rank, world size, library versions and options. The last one holds."""

    format: Reduced[int]
    recorder: Public[str]
    run: Reduced[str]
    run_named: Reduced[bool]
    launch: Reduced[str]
    restart: Public[int]
    started: Time[float]
    rank: Public[Rank | None]
    world: Public[World]
    in_group: Public[bool]
    child: Public[bool]
    layout: Public[list[tuple[str, World]]]
    id_field: Reduced[str | None]
    missing_hooks: Public[list[str]]
    versions: Public[dict[str, str]]


class Root(TypedDict):
    kind: Public[str]
    length: Public[Count | None]
    ordinal: Public[int]
    processed: Public[bool]


class SamplerLayer(TypedDict):
    kind: Public[str]
    bases: Public[list[str]]
    package: Public[str]
    settings: Reduced[dict[str, int | bool]]


class _PassOptions(TypedDict, total=False):
    skipped: Public[int]
    asked: Public[bool]
    feeds: Public[list[int]]
    convention: Reduced[str]  # in a bundle: how labels relate to tokens, which its counts no longer show


class Pass(_PassOptions):
    """An iteration of a loader: where it was made, its datasets and its sampler chain."""

    id: Public[Number]
    loader: Public[int]
    site: Public[str]
    step: Public[int]
    phase: Public[str | None]
    tokenizer: Public[int | None]
    length: Public[Count | None]
    roots: Public[list[Root]]
    view: Renamed[Number | None]
    source: Public[str]
    stream: Public[bool]
    chain: Public[list[SamplerLayer]]
    batch_size: Public[int | None]
    drop_last: Public[bool]
    workers: Public[int]


class PassEnd(TypedDict):
    """The loader ran out, or delivered its stated length."""

    id: Public[int]
    batches: Public[int]


class _StreamFields(TypedDict, total=False):
    labels: Reduced[str]
    shift_labels: Reduced[str]
    loss_mask: Reduced[str]
    mask: Reduced[str]
    padding_mask: Reduced[str]
    positions: Reduced[str]
    segments: Reduced[str]
    cu_seqlens: Reduced[str]
    lengths: Reduced[str]
    copy_of: Reduced[str]


class Stream(_StreamFields):
    tokens: Reduced[str]
    side: Public[int]


class _StructureOptions(TypedDict, total=False):
    in_code: Reduced[list[str]]  # the keys that the job's code spells out


class Structure(_StructureOptions):
    """A batch's containers and fields, and which fields hold tokens, labels and masks."""

    id: Reduced[int]
    containers: Reduced[dict[str, str]]
    fields: Reduced[list[tuple[str, str, int]]]
    streams: Reduced[list[Stream]]
    class_label: Reduced[str | None]


class _ModelOptions(TypedDict, total=False):
    start: Public[list[int]]


class Model(_ModelOptions):
    """A model's class, sizes, special ids and data-parallel group."""

    id: Public[int]
    kind: Public[str]
    inner: Public[int | None]
    embeddings: Public[int | None]
    synced: Public[bool]
    replicas: Public[list[Rank] | None]
    peers: Public[list[Rank] | None]
    encoder_decoder: Public[bool]
    causal: Public[bool]
    stop: Public[list[int]]


class _LossOptions(TypedDict, total=False):
    size: Private[int]  # a target may have been picked out by its labels
    model: Public[int]
    ignore: Public[int]
    reduced: Public[bool]
    classes: Public[int]


class Loss(_LossOptions):
    """How a loss's target, or a model's argument, relates to the fields of the delivered batch."""

    given_to: Public[str]
    pass_id: Public[int]
    batch: Public[int]
    relations: Reduced[dict[str, str]]


class _MarkerOptions(TypedDict, total=False):
    unknown: Public[bool]


class Marker(_MarkerOptions):
    role: Reduced[str]
    ids: Public[list[int]]


class _TokenizerOptions(TypedDict, total=False):
    turn_ends: Public[list[int]]
    endings: Reduced[list[int]]  # added tokens that a model may stop on; the others among them are words of the data


class Tokenizer(_TokenizerOptions):
    """Special ids and each role's marker ids."""

    id: Public[int]
    size: Public[int]
    bos: Public[int | None]
    eos: Public[int | None]
    pad: Public[int | None]
    mask: Public[int | None]
    sep: Public[int | None]
    terminator: Public[int | None]
    call: Public[int | None]
    special: Public[list[int]]
    blank: Public[list[int]]
    frame: Public[list[int] | None]
    markers: Public[list[Marker]]
    texts: Reduced[dict[str, str]]


class TokenizerFile(TypedDict):
    """The tokenizer as JSON, to show text."""

    id: Public[int]
    json: Private[str]


class Random(TypedDict):
    """Digests of the random generators before a worker's first fetch, and whether fetching moved them."""

    pass_id: Public[int]
    worker: Public[int]
    generators: Reduced[dict[str, tuple[int, bool]]]


class _FilterOptions(TypedDict, total=False):
    description: Private[str | None]


class Filter(_FilterOptions):
    """Rows that a dataset filter removed, and who called it."""

    root: Public[Root]
    before: Public[Count]
    after: Public[Count]
    removed: Public[list[int]]
    library: Public[str | None]
    site: Public[str]


class Mesh(TypedDict):
    """A device mesh."""

    names: Public[list[str]]
    shape: Public[list[World]]
    ranks: Public[list[Rank]]


class Group(TypedDict):
    """The ranks of a process group."""

    id: Public[int]
    ranks: Public[list[Rank]]


class Result(TypedDict):
    """Something saved, returned or scored. Its rows are in `values`."""

    id: Public[int]
    name: Reduced[str]
    how: Public[str]
    site: Public[str]
    place: Public[Place]


class Metric(TypedDict):
    """A metric merged its state across ranks."""

    kind: Public[str]
    pass_id: Public[int]
    rows: Public[int]


class _CheckpointOptions(TypedDict, total=False):
    only_weights: Public[bool]


class Checkpoint(_CheckpointOptions):
    """Training state was saved."""

    step: Public[int]
    place: Public[Place]
    file: Renamed[int]
    loader: Public[bool]


class Restore(Checkpoint):
    """Training state was loaded."""


class _ValueFacts(TypedDict, total=False):
    value: Reduced[int | bool]
    length: Reduced[int]
    sampler: Public[bool]
    roles: Reduced[str]
    id: Private[str | None]


class Attribute(_ValueFacts):
    type: Public[str]


class Local(Attribute, total=False):
    attributes: Reduced[dict[str, Attribute]]


class _FrameOptions(TypedDict, total=False):
    source: Private[str]
    locals: Reduced[dict[str, Local]]


class Frame(_FrameOptions):
    file: Reduced[str]
    line: Public[int | None]
    function: Public[str]
    library: Public[bool]


class _MisuseOptions(TypedDict, total=False):
    key: Public[str]  # these are literals or names in the job's code
    wanted: Public[list[str]]
    count: Public[int]


class Misuse(_MisuseOptions):
    how: Public[str]


class _FailureOptions(TypedDict, total=False):
    type: Public[str]
    message: Private[str]
    signs: Public[list[str]]
    frames: Public[list[Frame]]
    index: Reduced[int | None]
    misuse: Public[Misuse | None]
    samples: Reduced[list[int]]
    worker: Public[int]


class Failure(_FailureOptions):
    """An exception: type, message, frames, a summary of locals, and the indices being fetched."""

    how: Public[str]
    step: Public[int]
    place: Public[Place]


class Stall(TypedDict):
    """Where the main thread was after some seconds with nothing to record."""

    seconds: Public[float]
    frames: Public[list[Frame]]


class Gap(TypedDict):
    """The recorder missed something: a hook was absent or failed, or recording stopped."""

    where: Public[str]
    cause: Public[str]


class TokenCap(TypedDict):
    """Token storage reached its cap."""

    bytes: Public[int]


class Flush(TypedDict):
    """The size of every other file so far, by table. Readers stop at the last flush that all files reach."""


class End(TypedDict):
    """The process closed its trace."""


EVENTS: dict[str, type] = {
    "process": Process,
    "pass": Pass,
    "pass-end": PassEnd,
    "structure": Structure,
    "model": Model,
    "loss": Loss,
    "tokenizer": Tokenizer,
    "tokenizer-file": TokenizerFile,
    "random": Random,
    "filter": Filter,
    "mesh": Mesh,
    "group": Group,
    "result": Result,
    "metric": Metric,
    "checkpoint": Checkpoint,
    "restore": Restore,
    "failure": Failure,
    "stall": Stall,
    "gap": Gap,
    "token-cap": TokenCap,
    "flush": Flush,
    "end": End,
}
