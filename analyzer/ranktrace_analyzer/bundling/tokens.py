"""Removes the training text from token rows, and keeps what the rules read."""

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.tables import BLANK
from ranktrace_analyzer.reading.processes import Event
from ranktrace_analyzer.run import Run, derived
from ranktrace_analyzer.tokens.columns import lists_of
from ranktrace_analyzer.tokens.landmarks import Landmarks, spread
from ranktrace_analyzer.tokens.vocabulary import SPECIAL, Vocabulary, vocabularies

_IDS = ("id", "size", "bos", "eos", "pad", "mask", "sep", "terminator", "call")
_ID_LISTS = ("special", "blank", "turn_ends", "frame")


@derived
def _limits(run: Run, *named: tuple[str, str]) -> np.ndarray:
    """BLANK, and then the sizes that these events give, in order."""
    sizes = {event.get(key) for kind, key in named for event in run.events(kind)}
    return np.array([BLANK, *sorted(size for size in sizes if type(size) is int and 0 < size < 2**31)], np.int32)


def _clamped(ids: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Each id as the largest size that it reaches: out of range for one model, it may be a word to another."""
    return limits[limits.searchsorted(ids, "right") - 1]


def _buffers(values: np.ndarray, like: pl.Series) -> list[pa.Buffer | None]:
    valid = pa.py_buffer(np.packbits(like.is_not_null().to_numpy(), bitorder="little")) if like.null_count() else None
    return [valid, pa.py_buffer(values.astype(np.int32))]


def blank_sequences(run: Run, rank: int, chunk: pa.Table, keep_text: np.ndarray | None = None) -> pa.Table:
    """A chunk of the sequences table with only its landmarks left, except in the rows of `keep_text`."""
    frame = pl.DataFrame(chunk.select(["pass_id", "tokens", "padding_max", "last_label", "label_max"]))
    rows = lists_of(frame["tokens"])
    offsets, tokens = rows
    whole = np.zeros(len(frame), bool) if keep_text is None else np.asarray(keep_text, bool)
    blanked = np.full(len(tokens), BLANK, np.int32)
    pad, last, largest = (frame[name].fill_null(-1).to_numpy() for name in ("padding_max", "last_label", "label_max"))
    new_last, new_largest = np.where(last == -1, -1, BLANK), _clamped(largest, _limits(run, ("loss", "classes")))

    # One token a row is enough to show that the row is out of range.
    limits = _limits(run, ("tokenizer", "size"), ("model", "embeddings"))
    if len(tokens) and len(limits) > 1 and tokens.max() >= limits[1]:
        filled = np.flatnonzero(np.diff(offsets))
        tops = np.maximum.reduceat(tokens, offsets[filled])
        places = np.flatnonzero(tokens == np.repeat(tops, np.diff(offsets)[filled]))
        places = places[places.searchsorted(offsets[filled])]
        blanked[places] = _clamped(tokens[places], limits)

    pass_ids = frame["pass_id"].fill_null(-1).to_numpy()
    known = {pass_id: vocabularies(run).get((rank, pass_id), Vocabulary()) for pass_id in set(pass_ids.tolist())}
    for vocabulary in set(known.values()):
        own = np.isin(pass_ids, [pass_id for pass_id, each in known.items() if each == vocabulary])
        places = Landmarks(rows, vocabulary).kept()
        places = places if own.all() else places[own[offsets.searchsorted(places, "right") - 1]]
        blanked[places] = tokens[places]
        new_last = np.where(own & (vocabulary.kinds(last) & SPECIAL != 0), last, new_last)

    places = spread(offsets[:-1][whole], offsets[1:][whole])
    blanked[places] = tokens[places]
    values = pa.Array.from_buffers(pa.int32(), len(blanked), [None, pa.py_buffer(blanked)])
    for name, numbers, children in (
        ("tokens", offsets, [values]),
        ("padding_max", np.where(whole, pad, _clamped(pad, limits)), None),
        ("last_label", np.where(whole, last, new_last), None),
        ("label_max", np.where(whole, largest, new_largest), None),
    ):
        field = chunk.schema.field(name)
        array = pa.Array.from_buffers(field.type, len(frame), _buffers(numbers, frame[name]), children=children)
        chunk = chunk.set_column(chunk.schema.get_field_index(name), field, array)
    return chunk


def public_tokenizer(event: Event) -> Event:
    """What a bundle holds of a `tokenizer` event: ids, and the text of special tokens and role headers alone."""
    public: Event = {name: event[name] if type(event.get(name)) is int else None for name in _IDS}
    public |= {name: [token for token in event.get(name) or () if type(token) is int] for name in _ID_LISTS}
    public["markers"] = [
        {"role": str(marker["role"]), "ids": list(map(int, marker["ids"])), "unknown": bool(marker.get("unknown"))}
        for marker in event["markers"]
    ]
    named = {*public["special"], *public["blank"], *(token for each in public["markers"] for token in each["ids"])}
    public["texts"] = {
        str(token): str(event["texts"][str(token)]) for token in sorted(named) if str(token) in event["texts"]
    }
    return public
