"""Sorts batches by their structure, so that many are encoded at once. The rows do not depend on which those are."""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from ranktrace.encode.code_keys import keys_in_code
from ranktrace.encode.fields import Guess, are_next_tokens, find_class_label
from ranktrace.encode.records import Batch, Structure, positions_of
from ranktrace.encode.samples import encode_group
from ranktrace.encode.sequences import find_padding
from ranktrace.format import events
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.containers import leaf_name
from ranktrace.tensors.field_names import INTEGERS, role_by_name
from ranktrace.tensors.samples import digest_samples
from ranktrace.tensors.snapshot import HostCopy, Snapshot

MOST_STRUCTURES = 1024  # remembered; a batch whose keys are data has a new one every time


class _Structures(dict[Any, Structure]):
    pass


def _digest_copies(batches: list["Delivery"]) -> None:
    fetches = [batch.fetched for batch in batches if batch.fetched and batch.fetched.copies]
    contents, tags = digest_samples([sample for fetched in fetches for sample in fetched.copies or ()])
    start = 0
    for fetched in fetches:
        end = start + len(fetched.copies or ())
        fetched.contents, fetched.tags, fetched.copies = contents[start:end], tags[start:end], None
        start = end


def encode_deliveries(batches: list["Delivery"]) -> Iterator[Output]:
    _digest_copies(batches)
    groups: dict[Any, list[Batch]] = defaultdict(list)
    # Most batches have the same form as an earlier one, and nothing needs working out again.
    known: dict[Any, tuple[Batch, Structure, tuple[str, ...]]] = {}
    for batch in batches:
        batch.settle()
        described = [(path, own.dtype, own.shape, type(own), own.has_array) for path, own in batch.fields.items()]
        form = (batch.source, batch.circumstances, batch.samples, *batch.containers.items(), *described)
        if form in known:
            alike, structure, paths = known[form]
            batch.rows, batch.samples = alike.rows, alike.samples
        else:
            structure = yield from _structure_of(batch)
            batch.count_rows(structure.streams)
            paths = tuple(
                path for path, own in batch.fields.items() if own.has_content and own.shape[:1] == (batch.rows,)
            )
            if not structure.undecided and batch.blocks is None:
                known[form] = (batch, structure, paths)
        if batch.blocks is None or batch.first_row is not None:
            paddings = [find_padding(batch, stream) for stream in structure.streams]
        if batch.blocks is None:
            groups[(structure, paths, batch.source, batch.circumstances, *paddings)].append(batch)
        else:
            yield from encode_group(structure, paths, [batch])
    for (structure, paths, *_), group in groups.items():
        yield from encode_group(structure, paths, group)


class Delivery(Batch):
    __slots__ = ()
    encoder = staticmethod(encode_deliveries)

    def ready(self) -> bool:
        return not self.on_device or all(value.ready() for value in self.fields.values())

    def settle(self) -> None:
        """Count the samples, and turn tokens of other layouts into rows."""
        self.positions = positions_of(self.indices)
        if self.fetched is not None and self.fetched.count is not None:
            self.samples = self.fetched.count
        elif self.positions is not None:
            self.samples = len(self.positions)
        self.shapes = _shapes_text(tuple([value.shape for value in self.fields.values()]))
        self._rearrange(self._nested(), lambda array: array[:, 0])
        self._rearrange(self._flat(), lambda array: array[None])
        self._rearrange(self._time_major(), np.transpose)

    def _rearrange(self, paths: list[str], how: Callable[[np.ndarray], np.ndarray]) -> None:
        for path in paths:
            array, dtype = how(self.fields[path].array()), self.fields[path].dtype
            self.fields = self.fields | {path: HostCopy(array.shape, dtype, array.tobytes(), array.dtype)}

    def _nested(self) -> list[str]:
        """A tokenizer that is asked for tensors gives each sample a batch dimension, which the step then drops."""
        nested = {path: value for path, value in self.fields.items() if len(value.shape) == 3 and value.shape[1] == 1}
        shapes = {value.shape for value in nested.values() if value.dtype in ("int64", "int32")}
        return [path for path, value in nested.items() if value.has_array and value.shape in shapes]

    def _flat(self) -> list[str]:
        """The samples may lie end to end in one row that has no batch dimension."""
        if any(len(value.shape) > 1 for value in self.fields.values()):
            return []
        vectors = {path: value for path, value in self.fields.items() if value.has_array and value.shape}
        roles = {path: role_by_name(path) for path in vectors}
        ids = next((path for path, own in vectors.items() if own.dtype in INTEGERS and roles[path] is None), None)
        if ids is None:
            return []
        holds_samples = self.fetched is not None and (self.fetched.field == ids or self.fetched.is_flat)
        is_named = leaf_name(ids).endswith(("input_ids", "tokens")) and vectors[ids].shape != (self.samples,)
        alike = [path for path in vectors if vectors[path].shape == vectors[ids].shape and roles[path] != "cu_seqlens"]
        if holds_samples or is_named or "cu_seqlens" in roles.values():
            return alike
        if vectors[ids].shape == (self.samples,):
            return []
        return alike if any(are_next_tokens(vectors[path].array(), vectors[ids].array()) for path in alike) else []

    def _time_major(self) -> list[str]:
        fetched, samples = self.fetched, self.samples
        if samples < 2 or not fetched or not fetched.contents:
            return []
        if not fetched.time_major and (fetched.places or fetched.in_order):
            return []
        ambiguous = () if fetched.time_major else (1, samples, 2 * samples)
        return [
            path
            for path, value in self.fields.items()
            if value.has_array and value.shape[1:] == (samples,) and value.shape[0] not in ambiguous
        ]

    def count_rows(self, streams: list[events.TokenFields]) -> None:
        sizes = Counter(value.shape[0] for value in self.fields.values() if value.shape)
        if streams:
            self.rows = self.fields[streams[0].tokens].shape[0]
        elif sizes:
            self.rows = self.samples if self.samples in sizes else next(iter(sizes))
        else:
            is_nothing = all(value.dtype == "NoneType" for value in self.fields.values())
            self.rows = 0 if is_nothing else max(self.samples, 1)
        if self.samples < 0:
            # An unbatched stream yields whole batches, or else single samples.
            is_batched = any(len(value.shape) > 1 for value in self.fields.values()) or self.source.about.batch_size
            self.samples = self.rows if is_batched else 1


@functools.lru_cache(256)
def _shapes_text(shapes: tuple[tuple[int, ...], ...]) -> str:
    return json.dumps(shapes, separators=(",", ":"))


def _structure_of(batch: Batch) -> Generator[Output, None, Structure]:
    """Yields the event of a structure that is new."""
    if batch.blocks is not None and batch.blocks.structure is not None:
        return batch.blocks.structure
    source, encoder_decoder = batch.source, batch.circumstances.encoder_decoder
    fields: dict[str, Snapshot] = batch.fields
    described = [(path, value.dtype, len(value.shape)) for path, value in fields.items()]
    # Which fields share a shape decides their roles.
    shapes = [value.shape for value in fields.values()]
    alike = [(shapes.index(value.shape), value.has_array) for value in fields.values()]
    key = (source.about.loader, encoder_decoder, *batch.containers.items(), *described, *alike)
    structures = source.recording.notes(_Structures)
    known = structures.get(key)
    guess = Guess(fields, source.recording.settings.fields, encoder_decoder) if not known or known.undecided else None
    if guess is not None and (known is None or (guess.streams, guess.undecided) != (known.streams, known.undecided)):
        if len(structures) >= MOST_STRUCTURES:
            structures.clear()
        number, class_label = source.recording.number("structure"), find_class_label(fields)
        structures[key] = Structure(number, guess.streams, class_label, guess.undecided)
        in_code = keys_in_code([*batch.containers, *fields], source.files)
        yield event_row(events.Structure(number, batch.containers, described, guess.streams, class_label, in_code))
    if batch.blocks is not None:
        batch.blocks.structure = structures[key]
    return structures[key]
