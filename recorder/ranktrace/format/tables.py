"""The tables of a trace. A reader finds columns by name, so a new optional one needs no new format version."""

import math
import re
from enum import Enum
from typing import NamedTuple

import pyarrow as pa

FORMAT_VERSION = 2
CONTENTS_VERSION = 2  # of the way in which `samples.content` and `tag` are made

LARGEST_WORLD = 2**17
LONGEST_ROW = 2**26  # tokens

# Stands in a bundle for a token that was removed.
BLANK = -(2**31)

# The step of a batch that `preflight` read after it had stopped the training.
NO_STEP = -1

# Values of samples.row that are no row.
UNKNOWN_ROW, REMOVED = -1, -2

# Values of sequences.side.
PLAIN, CHOSEN, REJECTED, DECODER = range(4)

# Values of sequences.label_kind.
NO_LABELS, LABELS, SHIFT_LABELS, LOSS_MASK = range(4)

# What `sequences.spare` holds of each field, before the runs of all.
SPARE_NUMBERS = ("label_kind", "labels", "same", "next", "last_label", "label_max", "negative_label", "padding_labels")

# The names of tokens that generation may stop on, which a `tokenizer` event lists as `endings`.
ENDING_NAME = re.compile(r"end|eo[mst]|stop|return|call", re.IGNORECASE)

Bounds = tuple[float, float]


class Privacy(Enum):
    """What a default bundle may hold of a column or of an event's key. Each declares one; there is no default."""

    PUBLIC = "kept"
    TIME = "counted from the start of the run"
    RENAMED = "renamed; equal values stay equal"
    REDUCED = "reduced to structure"  # by the analyzer's function for that column or key; with none, it is left out
    DIGEST = "0, or a number that tells only which sample it is"
    LOSS = "left out with its table or event, unless `--losses` is given"
    PRIVATE = "left out"


class Column(NamedTuple):
    type: pa.DataType
    privacy: Privacy
    about: str
    bounds: Bounds | None = None  # given for a required column, which is never absent or null


class Table(NamedTuple):
    about: str
    columns: dict[str, Column]


def _table(about: str, /, **columns: Column) -> Table:
    return Table(about, columns)


PUBLIC, REDUCED, DIGEST, PRIVATE = Privacy.PUBLIC, Privacy.REDUCED, Privacy.DIGEST, Privacy.PRIVATE
ANY: Bounds = (-math.inf, math.inf)
COUNT: Bounds = (0, math.inf)

_TIME = Column(pa.float64(), Privacy.TIME, "Seconds since the Unix epoch; in a bundle, since the run began.")
_PASS = Column(pa.int32(), PUBLIC, "The pass, numbered within its process.", COUNT)
_PASS_IF_ANY = Column(pa.int32(), PUBLIC, "The pass, numbered within its process; -1 for none.", ANY)
_BATCH = Column(pa.int32(), PUBLIC, "The batch, numbered from 0 within its pass.", COUNT)
_BATCH_IF_ANY = _BATCH._replace(bounds=ANY)
_STEP = Column(pa.int64(), PUBLIC, "The optimizer step in progress; -1 once `preflight` has stopped the training.", ANY)
_POSITIONS = pa.list_(pa.int32())

TABLES: dict[str, Table] = {
    "events": _table(
        "Facts that are few: one JSON object each.",
        time=_TIME._replace(bounds=(-1e12, 1e12)),
        kind=Column(pa.string(), PUBLIC, "One of the event kinds below.", ANY),
        data=Column(pa.string(), REDUCED, "A JSON object.", ANY),
    ),
    "batches": _table(
        "One row for each batch that a loader delivered.",
        pass_id=_PASS,
        batch=_BATCH,
        time=_TIME,
        step=_STEP,
        worker=Column(pa.int32(), PUBLIC, "The loader worker that fetched it; -1 for the rank itself."),
        structure=Column(pa.int32(), REDUCED, "The `structure` event that describes its container.", ANY),
        shapes=Column(pa.string(), PUBLIC, "The shape of each field, as JSON.", ANY),
        rows=Column(pa.int32(), PUBLIC, "Rows in the batch.", COUNT),
        samples=Column(pa.int32(), PUBLIC, "Samples fetched for it.", COUNT),
        linked=Column(pa.bool_(), PUBLIC, "Whether each sample was found in its row, and not only assumed."),
        asked=_TIME._replace(about="When the job asked its loader for it."),
    ),
    "samples": _table(
        "One row for each delivery of a sample.",
        pass_id=_PASS,
        batch=_BATCH,
        slot=Column(pa.int32(), PUBLIC, "Its place among the samples fetched for the batch.", ANY),
        row=Column(pa.int32(), PUBLIC, "The batch row that holds it; -1 if unknown, -2 if it was removed.", ANY),
        position=Column(pa.int64(), REDUCED, "The index that the sampler drew; -1 in a stream.", ANY),
        part=Column(pa.int32(), PUBLIC, "Which of the pass's root datasets holds it.", ANY),
        sample=Column(pa.int64(), REDUCED, "Its index in that root dataset; -1 in a stream.", ANY),
        content=Column(pa.uint64(), DIGEST, "Digest of its arrays, or of its text if it has none; 0 if unknown.", ANY),
        tag=Column(pa.uint64(), DIGEST, "Digest of its scalars and names, or of its id field; 0 if it has none.", ANY),
        label=Column(pa.int64(), REDUCED, "Its class label."),
        roles=Column(pa.string(), REDUCED, "The roles of a conversation in the fetched sample, joined by commas."),
        id=Column(
            pa.string(), PRIVATE, "The value of the field named by `record --id-field`, or of a stream's own id."
        ),
        other=Column(pa.uint64(), DIGEST, "1 more than the index of another row that its dataset looked up for it."),
    ),
    "sequences": _table(
        "One row for each row of tokens, or for each sample where a collator joined several. Padding is left out.",
        pass_id=_PASS,
        batch=_BATCH,
        row=Column(pa.int32(), PUBLIC, "The batch row.", ANY),
        slot=Column(pa.int32(), PUBLIC, "The sample's slot; -1 if unknown.", ANY),
        side=Column(pa.int8(), PUBLIC, "0 plain; 1 chosen, 2 rejected, or two towers; 3 a decoder's labels.", (0, 3)),
        length=Column(pa.int32(), REDUCED, "Real tokens.", (0, LONGEST_ROW)),
        padding=Column(pa.int32(), PUBLIC, "Padding positions; null when no mask or length tells them apart."),
        constant_tail=Column(pa.int32(), REDUCED, "Length of the final run of one repeated token."),
        digest=Column(pa.uint64(), DIGEST, "Digest of the real tokens."),
        tokens=Column(_POSITIONS, REDUCED, f"Real token ids; null past the cap. A bundle blanks them to {BLANK}."),
        padding_max=Column(pa.int32(), REDUCED, "The largest id in the padding; 0 or null where there is none."),
        negative_ids=Column(pa.int32(), REDUCED, "Positions whose id is negative, padding included."),
        label_kind=Column(pa.int8(), PUBLIC, "0 no labels, 1 labels, 2 `shift_labels`, 3 only a loss mask.", (0, 3)),
        labelled=Column(_POSITIONS, REDUCED, "Start and end, in turn, of each run of labels that are not ignored."),
        labels=Column(pa.int32(), REDUCED, "Real positions whose label is not ignored."),
        same=Column(pa.int32(), REDUCED, "Of those, how many equal the token at their position."),
        next=Column(pa.int32(), REDUCED, "Of those, how many equal the following token, or have none after them."),
        last_label=Column(pa.int32(), REDUCED, "The label of the last real position; -1 if ignored."),
        label_max=Column(pa.int32(), REDUCED, "The largest label."),
        negative_label=Column(pa.int32(), REDUCED, "The negative label nearest to 0; 0 if there is none."),
        ignore=Column(pa.int32(), PUBLIC, "The label, besides negative ones, that was taken as ignored; -1 for none."),
        padding_labels=Column(pa.int32(), REDUCED, "Padding positions whose label is not ignored."),
        spare=Column(
            _POSITIONS,
            PRIVATE,
            "The label columns again, as each of the structure's `spare` fields would give them. For each field, the "
            "length of its `labelled` and its eight numbers; then each one's `labelled`.",
        ),
        position_starts=Column(_POSITIONS, PUBLIC, "Where position ids restart."),
        segment_starts=Column(_POSITIONS, PUBLIC, "Where segment ids, or the numbers in a mask, change."),
        cu_starts=Column(_POSITIONS, PUBLIC, "Where `cu_seqlens` begins a segment. A repeat is an empty segment."),
        overflow=Column(pa.int32(), PUBLIC, "Tokens that `cu_seqlens` claims beyond the end of the batch."),
        foreign=Column(pa.bool_(), REDUCED, "In a bundle: ids that the tokenizer lacks were blanked in or near it."),
    ),
    "calls": _table(
        "One row for each outermost call of a module with parameters.",
        call=Column(pa.int32(), PUBLIC, "The call, numbered within its process."),
        time=_TIME,
        step=_STEP,
        model=Column(pa.int32(), PUBLIC, "The `model` event that describes it.", ANY),
        grad=Column(pa.bool_(), PUBLIC, "Whether gradients were on.", ANY),
        training=Column(pa.bool_(), PUBLIC, "The module's `training` flag.", ANY),
        joined=Column(pa.bool_(), PUBLIC, "Whether a `Join` context was open.", ANY),
        pass_id=_PASS_IF_ANY,
        batch=_BATCH_IF_ANY,
        matched=Column(pa.bool_(), PUBLIC, "Whether it was given a tensor of that batch, else only the latest.", ANY),
        received=Column(pa.int32(), PUBLIC, "The last broadcast of its first input, also on the sender; -1 for none."),
    ),
    "updates": _table(
        "One row for each backward pass, written before it runs, and one for each optimizer step.",
        kind=Column(pa.string(), PUBLIC, "`backward` or `step`.", ANY),
        time=_TIME,
        step=_STEP,
        pass_id=_PASS_IF_ANY,
        batch=Column(pa.int32(), PUBLIC, "The batch of the last model call with gradients; -1 for none.", ANY),
    ),
    "losses": _table(
        "One row for each number that `backward` was called on, and one for each gradient norm that the job computed. "
        "Values that a device never finished are absent.",
        kind=Column(
            pa.string(), PUBLIC, "`loss` or `norm`; under a `GradScaler`, `scaled-loss` or `scaled-norm`.", ANY
        ),
        step=_STEP,
        pass_id=_PASS_IF_ANY,
        batch=_BATCH_IF_ANY,
        turn=Column(pa.int32(), PUBLIC, "Which of its batch's backward passes it is, or follows; from 0."),
        value=Column(pa.float64(), Privacy.LOSS, "The number, without the factor of a `GradScaler`."),
        rows=Column(_POSITIONS, Privacy.LOSS, "The batch row of each piece: a row, or a part where positions restart."),
        sums=Column(pa.list_(pa.float32()), Privacy.LOSS, "Each piece's loss, summed. Empty if the loss was fused."),
        counts=Column(_POSITIONS, Privacy.LOSS, "How many positions of each piece were scored."),
        bad_rows=Column(_POSITIONS, Privacy.LOSS, "If the loss is not finite: the rows that hold NaN or infinity."),
        bad_field=Column(pa.string(), PRIVATE, "The field in which they do."),
    ),
    "collectives": _table(
        "A row on entering each gather, broadcast, barrier or reduction of the job's own, and a row on leaving it.",
        collective=Column(pa.int32(), PUBLIC, "The collective, numbered within its process.", ANY),
        time=_TIME._replace(bounds=ANY),
        state=Column(pa.string(), PUBLIC, "`enter`, `exit` or `error`. The columns below are set on entry.", ANY),
        op=Column(pa.string(), PUBLIC, "The operation."),
        group=Column(pa.int32(), PUBLIC, "The `group` event that lists its ranks.", ANY),
        site=Column(pa.string(), PUBLIC, "File name and line of the call."),
        shape=Column(pa.string(), PUBLIC, "Shape of the input, as JSON."),
        dtype=Column(pa.string(), PUBLIC, "Type of the input."),
        slots=Column(pa.string(), PUBLIC, "Shapes of the output slots, as JSON, where they differ from the input's."),
        aliased=Column(pa.bool_(), PUBLIC, "Whether two output slots share memory."),
        root=Column(pa.int32(), PUBLIC, "The source of a broadcast or the destination of a gather; -1 for none."),
        step=_STEP._replace(bounds=None),
        pass_id=_PASS_IF_ANY._replace(bounds=None),
        batch=_BATCH._replace(bounds=None),
        queued=Column(pa.bool_(), PUBLIC, "Whether its backend returns at once, as NCCL does, and waits later."),
    ),
    "values": _table(
        "Row digests of tensors on their way from a batch to a result. A long column takes several rows, in order. "
        "Values that a device never finished are absent.",
        kind=Column(
            pa.string(),
            PUBLIC,
            "`field` of a batch; `input`, `output`, `top` (argmax or threshold) or `ranking` (top three) of a call; "
            "`scored` by a library's evaluation loop; `sent-rows`, `sent` or `received` (one digest a slot) in "
            "a collective; `result`, `result-ranking`, `result-top` (probabilities above 0.5, or classes stored as "
            "floats) or `result-index` (plain indices, not digests). A `result-text` or `result-counter` row only says "
            "that its column holds text, or counts up by one.",
            ANY,
        ),
        pass_id=_PASS_IF_ANY,
        batch=_BATCH_IF_ANY,
        owner=Column(pa.int32(), PUBLIC, "The call, collective or result; -1 for none.", ANY),
        name=Column(pa.string(), REDUCED, "The field or column.", ANY),
        digests=Column(pa.list_(pa.uint64()), DIGEST, "One digest a row.", ANY),
    ),
    "numbers": _table(
        "While several ranks evaluate: each loss that is computed, and what a small collective is sent.",
        kind=Column(pa.string(), PUBLIC, "`loss`; `sum` or `avg` for an all-reduce; or `gather`.", ANY),
        pass_id=_PASS,
        batch=_BATCH,
        collective=Column(pa.int32(), PUBLIC, "The collective; -1 for a loss.", ANY),
        values=Column(
            pa.list_(pa.float64()), Privacy.LOSS, "The numbers sent; or a loss's sum, and how many targets it had.", ANY
        ),
    ),
    "records": _table(
        "Conversations given to `ranktrace.records`, or found in a list in a failing frame.",
        name=Column(pa.string(), REDUCED, "The collection.", ANY),
        index=Column(pa.int64(), PUBLIC, "Its place in the collection.", ANY),
        id=Column(pa.string(), PRIVATE, "Its own id."),
        roles=Column(pa.string(), REDUCED, "Role names, joined by commas."),
    ),
    "sources": _table(
        "The first and last characters of the texts in the user's rows, by which a delivered sample is traced to one.",
        source=Column(pa.int32(), PRIVATE, "The `source` event.", ANY),
        row=Column(pa.int64(), PRIVATE, "The row in its file, from 0; or the root index, if it has no file.", ANY),
        line=Column(pa.int64(), PRIVATE, "The line on which the row begins, from 1; 0 if it has no file.", ANY),
        field=Column(pa.string(), PRIVATE, "The key that holds the text.", ANY),
        text=Column(pa.string(), PRIVATE, "Up to 40 characters; empty for a row with no text.", ANY),
    ),
    "views": _table(
        "What each position of a subset or concatenation refers to, in order.",
        view=Column(pa.int32(), Privacy.RENAMED, "The view, as named by a `pass` event.", ANY),
        part=Column(pa.int32(), PUBLIC, "The root dataset.", ANY),
        sample=Column(pa.int64(), REDUCED, "The index in it.", ANY),
    ),
}
