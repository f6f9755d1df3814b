"""The trace format. The recorder writes it, the analyzer reads it, and docs/trace-format.md is made from it."""

import pyarrow as pa

FORMAT_VERSION = 1

# Stands in a bundle for a token that was removed.
BLANK = -(2**31)

# Values of sequences.side.
PLAIN, CHOSEN, REJECTED, DECODER = range(4)

# Values of sequences.label_kind.
NO_LABELS, LABELS, SHIFT_LABELS, LOSS_MASK = range(4)


def _table(about: str, /, **columns: tuple[pa.DataType, str]) -> pa.Schema:
    fields = [pa.field(name, kind, metadata={"about": text}) for name, (kind, text) in columns.items()]
    return pa.schema(fields, metadata={"about": about})


_TIME = (pa.float64(), "Seconds since the Unix epoch; in a bundle, since the run began.")
_PASS = (pa.int32(), "The pass, numbered within its process; -1 for none.")
_BATCH = (pa.int32(), "The batch, numbered from 0 within its pass.")
_STEP = (pa.int64(), "The optimizer step in progress.")
_ROLES = (pa.string(), "Role names, joined by commas.")
_POSITIONS = pa.list_(pa.int32())

TABLES: dict[str, pa.Schema] = {
    "events": _table(
        "Facts that are few: one JSON object each.",
        time=_TIME,
        kind=(pa.string(), "One of the event kinds below."),
        data=(pa.string(), "A JSON object."),
    ),
    "batches": _table(
        "One row for each batch that a loader delivered.",
        pass_id=_PASS,
        batch=_BATCH,
        time=_TIME,
        step=_STEP,
        worker=(pa.int32(), "The loader worker that fetched it; -1 for the rank itself."),
        structure=(pa.int32(), "The `structure` event that describes its container."),
        shapes=(pa.string(), "The shape of each field, as JSON."),
        rows=(pa.int32(), "Rows in the batch."),
        samples=(pa.int32(), "Samples fetched for it."),
        linked=(pa.bool_(), "Whether each sample was found in its row, and not merely assumed to be there."),
    ),
    "samples": _table(
        "One row for each delivery of a sample.",
        pass_id=_PASS,
        batch=_BATCH,
        slot=(pa.int32(), "Its place among the samples fetched for the batch."),
        row=(pa.int32(), "The batch row that holds it; -1 if unknown, -2 if the collator removed it."),
        position=(pa.int64(), "The index that the sampler drew; -1 in a stream."),
        part=(pa.int16(), "Which of the pass's root datasets holds it."),
        sample=(pa.int64(), "Its index in that root dataset; -1 in a stream."),
        content=(pa.uint64(), "Digest of its arrays, or of its text if it has none; 0 if unknown."),
        tag=(pa.uint64(), "Digest of its scalars and names, or of its id field; 0 if it has none."),
        label=(pa.int64(), "Its class label."),
        roles=(pa.string(), "The roles of a conversation in the fetched sample, joined by commas."),
        id=(pa.string(), "The value of the field named by `record --id-field`."),
    ),
    "sequences": _table(
        "One row for each row of tokens, or for each sample where a collator joined several. Padding is left out.",
        pass_id=_PASS,
        batch=_BATCH,
        row=(pa.int32(), "The batch row."),
        slot=(pa.int32(), "The sample's slot; -1 if unknown."),
        side=(pa.int8(), "0 plain, 1 chosen, 2 rejected, 3 a decoder's labels."),
        length=(pa.int32(), "Real tokens."),
        padding=(pa.int32(), "Padding positions; null when no mask or length tells them apart."),
        constant_tail=(pa.int32(), "Length of the final run of one repeated token."),
        digest=(pa.uint64(), "Digest of the real tokens."),
        tokens=(_POSITIONS, f"The real token ids; null past the token cap. A bundle blanks them to {BLANK}."),
        padding_max=(pa.int32(), "The largest id in the padding; null or 0 where there is none."),
        negative_ids=(pa.int32(), "Positions whose id is negative, padding included; null for none."),
        label_kind=(pa.int8(), "0 no labels, 1 labels, 2 `shift_labels`, 3 only a loss mask."),
        labelled=(_POSITIONS, "Start and end, in turn, of each run of positions whose label is not ignored."),
        labels=(pa.int32(), "Real positions whose label is not ignored."),
        same=(pa.int32(), "Of those, how many equal the token at their position."),
        next=(pa.int32(), "Of those, how many equal the following token, or have none after them."),
        last_label=(pa.int32(), "The label of the last real position; -1 if ignored."),
        label_max=(pa.int32(), "The largest label."),
        negative_label=(pa.int32(), "The negative label nearest to 0; 0 if there is none."),
        ignore=(pa.int32(), "The label, besides negative ones, that was taken as ignored; -1 for none."),
        padding_labels=(pa.int32(), "Padding positions whose label is not ignored."),
        position_starts=(_POSITIONS, "Where position ids restart."),
        segment_starts=(_POSITIONS, "Where segment ids, or the numbers in a mask, change."),
        cu_starts=(_POSITIONS, "Where `cu_seqlens` begins a segment. A repeat is an empty segment."),
        overflow=(pa.int32(), "Tokens that `cu_seqlens` claims beyond the end of the batch."),
    ),
    "calls": _table(
        "One row for each outermost call of a module with parameters.",
        call=(pa.int32(), "The call, numbered within its process."),
        time=_TIME,
        step=_STEP,
        model=(pa.int32(), "The `model` event that describes it."),
        grad=(pa.bool_(), "Whether gradients were on."),
        training=(pa.bool_(), "The module's `training` flag."),
        joined=(pa.bool_(), "Whether a `Join` context was open."),
        pass_id=_PASS,
        batch=_BATCH,
        matched=(pa.bool_(), "True if an argument was a tensor of that batch; false if it is only the latest batch."),
    ),
    "collectives": _table(
        "A row on entering each gather, broadcast, barrier or all-reduce of the job's own, and a row on leaving it.",
        collective=(pa.int32(), "The collective, numbered within its process."),
        time=_TIME,
        state=(pa.string(), "`enter`, `exit` or `error`. The columns below are set on entry."),
        op=(pa.string(), "The operation."),
        group=(pa.int32(), "The `group` event that lists its ranks."),
        site=(pa.string(), "File name and line of the call."),
        shape=(pa.string(), "Shape of the input, as JSON."),
        dtype=(pa.string(), "Type of the input."),
        slots=(pa.string(), "Shapes of the output slots, as JSON, where they differ from the input's."),
        aliased=(pa.bool_(), "Whether two output slots share memory."),
        root=(pa.int32(), "The source of a broadcast or the destination of a gather; -1 for none."),
        step=_STEP,
        pass_id=_PASS,
        batch=_BATCH,
    ),
    "values": _table(
        "Row digests of tensors on their way from a batch to a result. Values that a device never finished are absent.",
        kind=(
            pa.string(),
            "`field` of a batch; `input`, `output`, `top` (argmax or threshold) or `ranking` (top three) of a call; "
            "`scored` by a library's evaluation loop; `sent-rows`, `sent` or `received` (one digest a slot) in "
            "a collective; `result`, `result-ranking`, `result-top` (probabilities above 0.5, or classes stored as "
            "floats) or `result-index` (plain indices, not digests).",
        ),
        pass_id=_PASS,
        batch=_BATCH,
        owner=(pa.int32(), "The call, collective or result; -1 for none."),
        name=(pa.string(), "The field or column."),
        digests=(pa.list_(pa.uint64()), "One digest a row."),
    ),
    "records": _table(
        "Conversations given to `ranktrace.records`, or found in a list in a failing frame.",
        name=(pa.string(), "The collection."),
        index=(pa.int64(), "Its place in the collection."),
        id=(pa.string(), "Its own id."),
        roles=_ROLES,
    ),
    "views": _table(
        "What each position of a subset or concatenation refers to, in order.",
        view=(pa.int32(), "The view, as named by a `pass` event."),
        part=(pa.int16(), "The root dataset."),
        sample=(pa.int64(), "The index in it."),
    ),
}

EVENTS: dict[str, str] = {
    "process": "Format version, run, launch, rank, world size, library versions and options. The last one holds.",
    "pass": "An iteration of a loader: where it was made, its datasets and its sampler chain.",
    "pass-end": "The loader ran out, or delivered its stated length.",
    "structure": "A batch's containers and fields, and which fields hold tokens, labels and masks.",
    "model": "A model's class, sizes, special ids and data-parallel group.",
    "loss": "How a loss's target, or a model's argument, relates to the fields of the delivered batch.",
    "tokenizer": "Special ids and each role's marker ids.",
    "tokenizer-file": "The tokenizer as JSON, to show text.",
    "random": "Digests of the random generators before a worker's first fetch, and whether fetching moved them.",
    "filter": "Rows that a dataset filter removed, and who called it.",
    "mesh": "A device mesh.",
    "group": "The ranks of a process group.",
    "result": "Something saved, returned or scored. Its rows are in `values`.",
    "metric": "A metric merged its state across ranks.",
    "checkpoint": "Training state was saved.",
    "restore": "Training state was loaded.",
    "failure": "An exception: type, message, frames, a summary of locals, and the indices being fetched.",
    "stall": "Where the main thread was after some seconds with nothing to record.",
    "gap": "The recorder missed something: a hook was absent or failed, or recording stopped.",
    "token-cap": "Token storage reached its cap.",
    "flush": "The size of every other file so far. Readers stop at the last flush that all files reach.",
    "end": "The process closed its trace.",
}
