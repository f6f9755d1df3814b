"""The events of a trace: each one's keys, with their types and their privacy.

The recorder writes these classes, and the reader gives them back. It refuses an event that does not fit its types. A
bundle holds only what is declared here, as it is declared. A key with a default may be absent, as a new one must be.
"""

import json
import time
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Annotated, Any, TypeVar

from ranktrace.format.tables import LARGEST_WORLD, Privacy

Value = TypeVar("Value")
Public = Annotated[Value, Privacy.PUBLIC]
Time = Annotated[Value, Privacy.TIME]
Renamed = Annotated[Value, Privacy.RENAMED]
Reduced = Annotated[Value, Privacy.REDUCED]
OfLoss = Annotated[Value, Privacy.LOSS]
Private = Annotated[Value, Privacy.PRIVATE]

Count = Annotated[int, range(2**63)]
Number = Annotated[int, range(2**31)]
Rank = Annotated[int, range(LARGEST_WORLD)]
World = Annotated[int, range(1, LARGEST_WORLD + 1)]
Place = tuple[int, int]  # a pass and a batch


class Event:
    """The reader fills these in. They are no keys: one is a column, and the other is whose file it is."""

    time: float = 0.0
    rank: int = -1


@dataclass(kw_only=True)
class ProcessInfo(Event):
    """Format version, run, launch, rank, world size, library versions and options. The last one holds."""

    format: Reduced[int]
    recorder: Public[str]
    run: Reduced[str]
    run_named: Reduced[bool]
    launch: Reduced[str]
    restart: Public[int]
    started: Time[float]
    rank: Public[Rank | None] = field()  # type: ignore[assignment]
    world: Public[World]
    in_group: Public[bool]
    child: Public[bool]
    layout: Public[list[tuple[str, World]]]
    id_field: Reduced[str | None]
    missing_hooks: Public[list[str]]
    versions: Public[dict[str, str]]
    by_scheduler: Public[bool] = False  # only Slurm or MPI gave it a rank, and their tasks may be unrelated jobs
    contents: Public[int] = 1  # how `samples.content` was made; digests compare only where this is equal
    losses: Public[bool] = False  # its recorder watches backward passes
    roles: Private[dict[str, str]] = field(default_factory=dict)
    fields: Private[dict[str, str]] = field(default_factory=dict)
    master: Private[int | None] = None
    keyed: Reduced[int | None] = None  # in a bundle: digests compare only with those under the same key
    redacted: Reduced[bool] = False  # in a bundle of format 2 or later, which does not show which values are equal


@dataclass(frozen=True)
class Root:
    """A dataset whose indices name samples."""

    kind: Public[str]
    length: Public[Count | None]
    ordinal: Public[int]  # among roots of this kind and length, so that ranks that build the same datasets agree
    processed: Public[bool]  # its rows were made from the user's rows, but not one for one
    wraps: Public[bool] = False  # it reads the roots after it, and a delivery has their index where that was seen


@dataclass
class SamplerLayer:
    kind: Public[str]
    bases: Public[list[str]]
    package: Public[str]
    settings: Reduced[dict[str, int | bool]]
    known: Public[bool | None] = None  # it is torch's, or of a library that has an adapter
    pads_stream: Public[bool] = False  # it fills a stream's last step with samples from the start


@dataclass
class PassBegan(Event):
    """An iteration of a loader: where it was made, its datasets and its sampler chain."""

    id: Public[Number]
    loader: Public[int]
    site: Public[str]
    length: Public[Count | None]
    roots: Public[list[Root]]
    source: Public[str]  # `loader`; `dispatch`, where one rank fetches for all; or `model`, where there is no loader
    stream: Public[bool]
    step: Public[int] = 0
    phase: Public[str | None] = None
    tokenizer: Public[int | None] = None
    view: Renamed[Number | None] = None
    chain: Public[list[SamplerLayer]] = field(default_factory=list)
    batch_size: Public[int | None] = None
    drop_last: Public[bool] = False
    workers: Public[int] = 0
    persistent: Public[bool] = False  # its workers outlive a pass
    sizes: Public[list[Count]] = field(default_factory=list)  # of the sources that lie end to end in its one root
    skipped: Public[int] = 0
    feeds: Public[list[int]] = field(default_factory=list)
    convention: Reduced[str | None] = None  # in a bundle: how labels relate to tokens, which its counts no longer show
    epochs_before: Public[Count] = 0  # set by the analyzer in a window of steps: how many of its loader's it leaves out


@dataclass
class Mixture(Event):
    """The weights that the job stated for the sources of a pass's dataset."""

    pass_id: Public[int]
    weights: OfLoss[list[float]]  # a sampler's may be made from the labels


@dataclass
class LoaderMade(Event):
    """A loader over a dataset with indices was made. It may never be read."""

    loader: Public[int]
    site: Public[str]
    dataset: Public[int]  # equal for the loaders of one dataset, and for those of lists of one length


@dataclass
class PassEnded(Event):
    """The loader ran out, or delivered its stated length."""

    id: Public[int]
    batches: Public[int]


@dataclass
class TokenFields:
    """One field of tokens, and the fields that go with it."""

    tokens: Reduced[str]
    side: Public[int]
    labels: Reduced[str | None] = None
    shift_labels: Reduced[str | None] = None
    loss_mask: Reduced[str | None] = None
    mask: Reduced[str | None] = None
    padding_mask: Reduced[str | None] = None
    positions: Reduced[str | None] = None
    segments: Reduced[str | None] = None
    cu_seqlens: Reduced[str | None] = None
    lengths: Reduced[str | None] = None
    copy_of: Reduced[str | None] = None
    tower: Public[str | None] = None  # of two texts that are encoded apart: `first`, and `second` or `positive`
    spare: Private[list[tuple[str, str]]] = field(default_factory=list)  # the role and path of each in `spare`
    open_mask: Reduced[str | None] = None  # set by the analyzer: a field that may or may not decide what is trained
    inferred_mask: Public[bool] = False  # likewise: `loss_mask` was a spare field, and nobody named it


@dataclass
class Structure(Event):
    """A batch's containers and fields, and which fields hold tokens, labels and masks."""

    id: Reduced[int]
    containers: Reduced[dict[str, str]]
    fields: Reduced[list[tuple[str, str, int]]]
    streams: Reduced[list[TokenFields]]
    class_label: Reduced[str | None]
    in_code: Reduced[list[str]] = field(default_factory=list)  # the keys that the job's code spells out


@dataclass(kw_only=True)
class Model(Event):
    """A model's class, sizes, special ids and data-parallel group."""

    id: Public[int]
    kind: Public[str]
    inner: Public[int | None]
    embeddings: Public[int | None]  # the rows of its largest
    smallest_embedding: Public[int | None] = None
    synced: Public[bool]
    replicas: Public[list[Rank] | None]
    peers: Public[list[Rank] | None]
    encoder_decoder: Public[bool]
    causal: Public[bool]
    stop: Public[list[int]]
    start: Public[list[int]] = field(default_factory=list)
    decoder_start: Public[int | None] = None  # the token that it puts before a decoder's labels
    placeholders: Public[list[int]] = field(default_factory=list)  # ids that stand for an image, a video or a sound


@dataclass
class Probe(Event):
    """How what a model, an embedding or a loss was given relates to the fields of the delivered batch."""

    given_to: Public[str]
    pass_id: Public[int]
    batch: Public[int]
    relations: Reduced[dict[str, str]]
    size: Private[int | None] = None  # a target may have been picked out by its labels
    ignore: Public[int] = -100
    reduced: Public[bool] = True
    classes: Public[int] = 0  # of a loss; the rows of an embedding


@dataclass
class Overlap:
    """How the scored positions lie against those that one field selects, at the offset at which they fit best."""

    offset: OfLoss[int]
    outside: OfLoss[Count]  # scored, and not selected
    rows: OfLoss[list[Number]]  # in which some are


@dataclass
class Scoring(Event):
    """On a sampled backward pass: which positions of a batch its loss scored, and with what weight."""

    pass_id: Public[int]
    batch: Public[int]
    step: Public[int]
    scored: OfLoss[Count]
    masks: Reduced[dict[str, Overlap]]  # for each field that could be a mask, and so select where it is not 0
    labels: Reduced[dict[str, Overlap]]  # for each that could be labels, and select where it is not ignored
    weight: OfLoss[float | None]  # of all scored positions together, if each has the same
    by_class: OfLoss[bool]  # it is a loss on classes or tokens, and not a distance
    is_sole: OfLoss[bool]  # the loss has no other term
    is_first: OfLoss[bool | None]  # the gradients were empty before it


@dataclass
class Gradients(Event):
    """On a sampled step: whether the gradients were as its last backward pass left them, until clipped or applied."""

    step: Public[int]
    untouched: OfLoss[bool]


@dataclass
class Unstepped(Event):
    """No optimizer has stepped: whether some weights are as they were at the first backward pass."""

    backwards: Public[Count]
    unchanged: OfLoss[bool]


@dataclass
class Attention(Event):
    """On a sampled batch of packs: whether the first token of each sample saw the token before it."""

    pass_id: Public[int]
    batch: Public[int]
    boundaries: Public[Count]
    crossed: OfLoss[Count]
    nearly: OfLoss[Count]  # of those, how many were cut one token early or late
    rows: OfLoss[list[Number]]  # in which some were crossed
    masked: OfLoss[bool]  # attention was cut anywhere at all


@dataclass
class Contrast(Event):
    """On a sampled batch whose loss chooses among gathered embeddings: at which of them its targets point."""

    pass_id: Public[int]
    batch: Public[int]
    rows: Public[Count]
    candidates: Public[Count]
    own_candidates: OfLoss[Count]  # that this rank sent
    foreign: OfLoss[list[Number]]  # the rows whose target is none of those
    masked: OfLoss[list[Number]]  # the rows whose target was given no chance
    twinned: OfLoss[list[Number]]  # the rows whose target equals another candidate


@dataclass
class Unaligned(Event):
    """Rows of a CTC loss that have fewer frames than their targets need, so that their loss is infinite."""

    pass_id: Public[int]
    batch: Public[int]
    rows: Public[Count]
    short: OfLoss[list[tuple[Number, Count, Count]]]  # a row, its frames, and the frames that it needs


@dataclass
class RoleMarker:
    role: Reduced[str]
    ids: Public[list[int]]
    unknown: Public[bool] = False


@dataclass
class Tokenizer(Event):
    """Special ids. The analyzer learns the keys from `terminator` on from a `template` event, and a bundle has them."""

    id: Public[int]
    size: Public[int]
    bos: Public[int | None]
    eos: Public[int | None]
    pad: Public[int | None]
    mask: Public[int | None]
    sep: Public[int | None]
    special: Public[list[int]]
    texts: Reduced[dict[str, str]]
    terminator: Public[int | None] = None
    call: Public[int | None] = None
    blank: Public[list[int]] = field(default_factory=list)
    frame: Public[list[int] | None] = None
    markers: Public[list[RoleMarker]] = field(default_factory=list)
    turn_ends: Public[list[int]] = field(default_factory=list)
    endings: Reduced[list[int]] = field(default_factory=list)  # added tokens that a model may stop on
    blocks: Public[list[tuple[int, int]]] = field(
        default_factory=list
    )  # tokens that open and close reasoning or a call
    opening: Public[list[int]] = field(default_factory=list)  # special tokens before the template's first header
    before_reply: Public[list[int]] = field(default_factory=list)  # in its generation prompt: what ends the question
    reply_prompt: Public[list[int]] = field(default_factory=list)  # and the rest, from the reply's header on
    respells_spaces: Public[bool] = False  # that is as it is split before a word, and not as at the end of a prompt
    markers_from_rows: Public[bool] = False  # `markers` are those that the rows show, and no template's


@dataclass
class Template(Event):
    """Made-up conversations as a tokenizer's chat template renders them, with the text of their tokens."""

    id: Public[int]
    renderings: Private[dict[str, str]]
    added: Private[dict[str, str]]
    pieces: Private[dict[str, str]]


@dataclass
class TokenizerFile(Event):
    """The tokenizer as JSON."""

    id: Public[int]
    json: Private[str]


@dataclass
class RandomStates(Event):
    """Digests of the random generators before a worker's first fetch, and whether fetching moved them."""

    pass_id: Public[int]
    worker: Public[int]
    generators: Reduced[dict[str, tuple[int, bool]]]


@dataclass
class Filter(Event):
    """Rows that a dataset filter removed, and who called it."""

    root: Public[Root]
    before: Public[Count]
    after: Public[Count]
    removed: Public[list[int]]
    library: Public[str | None]
    site: Public[str]
    description: Private[str | None] = None
    by_map: Public[bool] = False  # set by the analyzer: the rows show that a `shrunk` map left these out


@dataclass
class Shrunk(Event):
    """A batched `map` gave fewer rows than it got, and other ones. It may have joined rows, or left some out."""

    root: Public[Root]  # of the rows that it got
    result: Public[Root]
    before: Public[Count]
    library: Public[str | None]
    site: Public[str]
    source: Private[int | None] = None  # that holds the rows that it got


@dataclass
class Source(Event):
    """A data file that the job opened, or the rows that a `map` got. A bundle has no such event."""

    id: Private[int]
    name: Private[str | None]  # of the file
    rows: Private[Count | None]  # None if it was not read, and `sources` has nothing of it
    root: Private[Root | None]  # the dataset that holds its rows in order, after those of earlier files


@dataclass
class TokenizerFolder(Event):
    """The tokenizer that lies beside a file that the job opened, where it used none of transformers."""

    json: Private[str]
    config: Private[str]


@dataclass
class Edited(Event):
    """A tensor or an array that a dataset holds was edited in place again, on another visit to the same samples."""

    pass_id: Public[int]
    batch: Public[int]
    slot: Public[int | None]  # of the sample whose fetch edited it; None if the batch itself held it
    field: Private[str] = ""


@dataclass
class Growth(Event):
    """Set by the analyzer: rows with no index that are earlier rows, with the same few tokens once more."""

    pass_id: Public[int]
    tokens: Public[Count]
    rows: Public[list[Place]]  # the batch and row of the first few
    count: Public[Count]


@dataclass
class LateAnswers(Event):
    """Set by the analyzer: rows whose targets begin one token after the separator that ends every prompt."""

    pass_id: Public[int]
    rows: Public[list[Place]]  # the batch and row of those that were examined


@dataclass
class Prompts(Event):
    """Set by the analyzer: a pass without gradients, whose one batch came back inside the rows that were trained on."""

    pass_id: Public[int]


@dataclass
class Mesh(Event):
    """A device mesh. A dimension with no name has an empty one."""

    names: Public[list[str]]
    shape: Public[list[World]]
    ranks: Public[list[Rank]]


@dataclass
class Team(Event):
    """Ranks that a library put to work with this one."""

    role: Public[str]  # `replicas` read different samples; `stages` of a pipeline and `slices` of a sequence share them
    ranks: Public[list[Rank]]
    library: Public[str]


@dataclass
class Slice(Event):
    """On a sampled batch: the model was given one of several equal parts of it."""

    parts: Public[World]
    is_first: Public[bool]


@dataclass
class Group(Event):
    """The ranks of a process group."""

    id: Public[int]
    ranks: Public[list[Rank]]


@dataclass
class ResultMade(Event):
    """Something saved, returned or scored. Its rows are in `values`."""

    id: Public[int]
    name: Reduced[str]
    how: Public[str]
    site: Public[str]
    place: Public[Place]
    file: Renamed[int | None] = None  # of a text file or a pickle, which may as well be a log: a digest of its path


@dataclass
class Metric(Event):
    """A metric merged its state across ranks."""

    kind: Public[str]
    pass_id: Public[int]
    rows: Public[int]


@dataclass
class MetricComputed(Event):
    """A metric gave its figure after batches of a pass that does not train, and which earlier passes it still held."""

    kind: Public[str]
    site: Public[str]
    pass_id: Public[int]
    earlier: Public[list[int]]  # the last few


@dataclass
class StateSaved(Event):
    """Training state was saved."""

    step: Public[int]
    place: Public[Place]
    file: Renamed[int]
    loader: Public[bool]
    only_weights: Public[bool] = False
    guessed: Public[bool] = False  # no model was seen to take the batch at `place`; it was only the latest


@dataclass
class StateLoaded(StateSaved):
    """Training state was loaded."""


@dataclass
class Attribute:
    type: Public[str]
    value: Reduced[int | bool | None] = None
    length: Reduced[int | None] = None
    sampler: Public[bool] = False
    roles: Reduced[str | None] = None
    id: Private[str | None] = None


@dataclass
class Local(Attribute):
    attributes: Reduced[dict[str, Attribute]] = field(default_factory=dict)


@dataclass
class Frame:
    file: Reduced[str]
    line: Public[int | None]
    function: Public[str]
    library: Public[bool]
    source: Private[str] = ""
    locals: Reduced[dict[str, Local]] = field(default_factory=dict)
    # Where its code mentions the last batch: the line, whether after `**`, and any attribute and literal key after it.
    batch_uses: Private[list[tuple[int, bool, str, str]]] = field(default_factory=list)


@dataclass
class Misuse:
    how: Public[str]
    key: Public[str] = ""  # these are literals or names in the job's code
    wanted: Public[list[str]] = field(default_factory=list)
    count: Public[int] = 0


@dataclass
class Raised(Event):
    """An exception: type, message, frames, a summary of locals, and the indices being fetched."""

    how: Public[str]  # in a `fetch`; `uncaught`; before an `exit`; or at the end of a `thread`
    step: Public[int]
    place: Public[Place]
    type: Public[str] = ""
    message: Private[str] = ""
    frames: Public[list[Frame]] = field(default_factory=list)
    index: Reduced[int | None] = None
    signs: Public[list[str]] = field(default_factory=list)  # the analyzer reads these two from the keys above
    misuse: Public[Misuse | None] = None
    samples: Reduced[list[int]] = field(default_factory=list)
    worker: Public[int] = -1
    parts: Public[list[int]] = field(default_factory=list)  # each sample's root, as a place among those of the pass


@dataclass
class Stall(Event):
    """Where the main thread was after some seconds with nothing to record."""

    seconds: Public[float]
    frames: Public[list[Frame]]


@dataclass
class Gap(Event):
    """The recorder missed something: a hook was absent or failed, or rows could not be written."""

    where: Public[str]
    cause: Public[str]
    first_step: Public[int | None] = None  # whose rows were given up
    last_step: Public[int | None] = None  # a second event with the same first step gives it, if recording went on


@dataclass
class TokenCap(Event):
    """Token storage reached its cap."""

    bytes: Public[int]
    step: Public[int | None] = None  # the first whose batches have no tokens


@dataclass
class Preflight(Event):
    """`ranktrace preflight` stopped the training. Later batches were read without the model."""

    steps: Public[Count]


@dataclass
class ReadingLimit(Event):
    """`ranktrace preflight` stopped reading a loader before its end."""

    pass_id: Public[int]
    batches: Public[Count]


@dataclass
class Piece(Event):
    """What the rows that the next `flush` event vouches for are about. A bundle has no such event."""

    start: Private[Count]  # where its events begin in their file
    flushes: Private[Count]  # that are in the tables by now; the journal goes on from there
    steps: Private[tuple[int, int] | None]  # the least and the greatest
    batches: Private[list[tuple[int, int, int]]]  # each pass, with its least and greatest batch
    is_resting: Private[bool]  # no row has come since a `resting` event


@dataclass
class Flush(Event):
    """The size of every other file so far, by table. Readers stop at the last flush that all files reach."""


@dataclass
class Resting(Event):
    """The process left its group, or handed back a task's result, with all written. Its launcher may now kill it."""


@dataclass
class End(Event):
    """The process closed its trace."""


EVENTS: dict[str, type[Event]] = {
    "process": ProcessInfo,
    "loader": LoaderMade,
    "pass": PassBegan,
    "mixture": Mixture,
    "pass-end": PassEnded,
    "structure": Structure,
    "model": Model,
    "loss": Probe,
    "scoring": Scoring,
    "gradients": Gradients,
    "unstepped": Unstepped,
    "attention": Attention,
    "contrast": Contrast,
    "unaligned": Unaligned,
    "tokenizer": Tokenizer,
    "template": Template,
    "tokenizer-file": TokenizerFile,
    "random": RandomStates,
    "filter": Filter,
    "shrunk": Shrunk,
    "source": Source,
    "tokenizer-folder": TokenizerFolder,
    "edited": Edited,
    "growth": Growth,
    "late-answers": LateAnswers,
    "prompts": Prompts,
    "mesh": Mesh,
    "team": Team,
    "slice": Slice,
    "group": Group,
    "result": ResultMade,
    "metric": Metric,
    "metric-computed": MetricComputed,
    "checkpoint": StateSaved,
    "restore": StateLoaded,
    "failure": Raised,
    "stall": Stall,
    "gap": Gap,
    "token-cap": TokenCap,
    "preflight": Preflight,
    "reading-limit": ReadingLimit,
    "piece": Piece,
    "flush": Flush,
    "resting": Resting,
    "end": End,
}
KINDS = {declaration: kind for kind, declaration in EVENTS.items()}


def to_json(event: Event) -> str:
    def plain(value: Any) -> Any:
        return {key.name: getattr(value, key.name) for key in fields(value)} if is_dataclass(value) else int(value)

    return json.dumps(event, default=plain)


def event_values(event: Event) -> tuple[float, str, str]:
    """Its row in `events`, if it happens now."""
    return time.time(), KINDS[type(event)], to_json(event)
