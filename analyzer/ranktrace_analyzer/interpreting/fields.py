"""Chooses among the spare fields that the recorder stored, and puts the chosen one's label columns in place."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE, Lists, build, offsets_of
from ranktrace.format.events import Event, Structure, TokenFields
from ranktrace.format.tables import CHOSEN, LONGEST_ROW, PLAIN, REJECTED, SPARE_NUMBERS
from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass
from ranktrace_analyzer.derived.tokens.columns import lists_of
from ranktrace_analyzer.derived.tokens.consumers import consumer_of
from ranktrace_analyzer.derived.tokens.conventions import UNKNOWN_LABELLING, labellings
from ranktrace_analyzer.derived.tokens.landmarks import spread
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.processes import Process, ProcessView, RowFilter
from ranktrace_analyzer.reading.run import Run

# Such a name lets a field show a fault. Only a loss that was seen to be masked lets it vouch for anything.
_SUGGESTS_LOSS = re.compile(r"mask|weight|loss|train|supervis")
_HEAD = 1 + len(SPARE_NUMBERS)  # numbers of each field, at the start of a row's `spare`
_PLACE = ("pass_id", "batch", "side")


class _Choice(NamedTuple):
    stream: TokenFields
    spare: int = -1  # which of its spare fields gives the label columns


def is_named(path: str | None, name: str | None) -> bool:
    return path is not None and name in (path, path.rpartition(".")[2])


def _choose(run: Run, loader: Loader, stream: TokenFields, given: Mapping[str, str]) -> _Choice:
    for at, (role, path) in enumerate(stream.spare):
        if role == "labels" and is_named(path, given.get(role)):
            return _Choice(dataclasses.replace(stream, labels=path, shift_labels=None), at)
        if role == "loss_mask" and is_named(path, given.get(role)):
            return _Choice(dataclasses.replace(stream, loss_mask=path), at)
    spare = [(at, *own) for at, own in enumerate(stream.spare) if not is_named(own[1], given.get("ignore"))]
    consumer, labelling = consumer_of(run, loader), labellings(run).get(loader, UNKNOWN_LABELLING)
    # What the loss was seen to take goes before what a name suggests.
    usual = consumer.targets[stream.shift_labels or stream.labels or stream.tokens]
    for at, role, path in [] if "labels" in given else spare:
        if role == "labels" and consumer.targets[path] > usual:
            return _Choice(dataclasses.replace(stream, labels=path, shift_labels=None), at)
    masks = [(at, path) for at, role, path in spare if role == "loss_mask"]
    rivals = [path for _, role, path in spare if role == "labels"]
    if rivals and not (usual or masks or "labels" in given):
        return _Choice(dataclasses.replace(stream, open_mask=rivals[0]))
    if not masks or stream.loss_mask or consumer.takes_labels_as_given:
        return _Choice(stream)
    (at, path), has_labels = masks[0], bool(stream.labels or stream.shift_labels)
    is_seen = any(not loss.reduced for loss in consumer.losses + consumer.token_losses)
    # Labels that mask nothing, or none at all before a loss over the vocabulary, leave that job to some other field.
    is_needed = labelling.causal and labelling.masks_nothing if has_labels else consumer.predicts_tokens
    if len(masks) == 1 and (is_seen or is_needed or _SUGGESTS_LOSS.search(path)):
        open_mask = None if is_seen else path
        return _Choice(dataclasses.replace(stream, loss_mask=path, inferred_mask=True, open_mask=open_mask), at)
    return _Choice(dataclasses.replace(stream, open_mask=path if has_labels else None))


def _label_columns(spare: Lists, chosen: np.ndarray, counts: np.ndarray) -> pa.RecordBatch:
    """For each row, those of the `chosen` one of its `counts` spare fields."""
    starts, sizes = spare.offsets[:-1], np.diff(spare.offsets)
    if (sizes < counts * _HEAD).any():
        raise RanktraceError("the trace is damaged: a `spare` column is shorter than its structure says")
    first = starts + counts * _HEAD
    for earlier in range(int(chosen.max())):
        first = first + spare.values.take(starts + earlier * _HEAD, mode="clip") * (earlier < chosen)
    head = starts + chosen * _HEAD
    last = first + spare.values[head]
    if ((first < starts) | (last < first) | (last > spare.offsets[1:]) | (last - first > 2 * LONGEST_ROW)).any():
        raise RanktraceError("the trace is damaged: a `spare` column does not hold the runs that it lists")
    columns: dict[str, Any] = {name: spare.values[head + at] for at, name in enumerate(SPARE_NUMBERS, 1)}
    columns["labelled"] = Lists(offsets_of(last - first), spare.values[spread(first, last)])
    return build("sequences", len(starts), columns)


class WithChosenFields(ProcessView):
    def __init__(self, inner: Process, run: Run, rank: int, given: Mapping[str, str]) -> None:
        super().__init__(inner)
        batches = run.with_rank(rank, "batches").table("batches", "pass_id", "batch", "structure").filter(rank=rank)
        passes = dict(batches.select("structure", "pass_id").unique("structure", keep="first").iter_rows())
        self._structures: list[Any] = []
        choices = []
        for structure in inner.all(Structure):
            epoch = epoch_of_pass(run).get((rank, passes.get(structure.id, -1)))
            own = [_choose(run, epoch.loader, each, given) if epoch else _Choice(each) for each in structure.streams]
            self._structures.append(changed(structure, streams=[choice.stream for choice in own]))
            for stream, chosen in own:
                # A plain stream's rows may be the two sides of pairs, stacked.
                for side in (PLAIN, CHOSEN, REJECTED) if stream.side == PLAIN else (stream.side,):
                    if chosen >= 0:
                        choices.append((structure.id, side, chosen, len(stream.spare)))
        schema = {"structure": pl.Int32, "side": pl.Int8, "chosen": pl.Int64, "count": pl.Int64}
        self._choices = batches.join(pl.DataFrame(choices, schema, orient="row"), "structure").unique(_PLACE)

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        return self._structures if kind is Structure else self.inner.all(kind)

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        names = [name for name in columns if name in ("labelled", *SPARE_NUMBERS)]
        if table != "sequences" or not names or not len(self._choices):
            yield from self.inner.chunks(table, columns, where)
            return
        for chunk in self.inner.chunks(table, list(dict.fromkeys([*columns, *_PLACE, "spare"])), where):
            frame = pl.DataFrame(chunk.select([*_PLACE, "spare", *names])).with_row_index("at")
            own = frame.join(self._choices, _PLACE, maintain_order="left")
            if len(own):
                new = _label_columns(lists_of(own["spare"]), own["chosen"].to_numpy(), own["count"].to_numpy())
                placed = pl.DataFrame(new.select(names)).with_columns(own["at"])
                frame = pl.concat([frame.join(own, "at", "anti").select(placed.columns), placed]).sort("at")
                for name in names:
                    column = (
                        frame[name].to_arrow(compat_level=pl.CompatLevel.oldest()).cast(BARE[table].field(name).type)
                    )
                    chunk = chunk.set_column(chunk.column_names.index(name), name, column)
            yield chunk.select(list(columns))
