"""The few token ids that mean something: special tokens, white space and role headers."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ranktrace.format.events import Model, Tokenizer
from ranktrace_analyzer.derived.loaders.passes import passes
from ranktrace_analyzer.findings.roles import TOOL, UNKNOWN, role_named
from ranktrace_analyzer.reading.run import Run, derived

# What a token may be, as bits.
SPECIAL, SPACE, STOP, ENDS_TURN, ANCHOR = 1, 2, 4, 8, 16

_LARGEST_ID = 2**22  # a lookup table is as long as the largest id that a trace names
_MOST_MARKERS = 256
LONGEST_MARKER = 30  # tokens; another model's header is spelt out in many
# An embedding is often padded to a round size, and a tokenizer may have some tokens that were added after it.
SIZE_SLACK, MOST_SPARE_ROWS = 0.1, 1024


class Marker(NamedTuple):
    name: str
    role: int
    ids: tuple[int, ...]
    anchor: int  # the place of the token that is searched for


@dataclass(frozen=True)
class Vocabulary:
    size: int | None = None  # None with no tokenizer; the ids then come from a model's configuration
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    mask: int | None = None
    terminator: int | None = None
    call: int | None = None
    frame: tuple[int, ...] = ()  # the tokens on either side of a role's name
    stops: frozenset[int] = frozenset()
    turn_ends: frozenset[int] = frozenset()
    special: frozenset[int] = frozenset()
    spaces: frozenset[int] = frozenset()
    markers: tuple[Marker, ...] = ()  # longest first
    markers_from_rows: bool = False
    blocks: tuple[tuple[int, int], ...] = ()
    opening: tuple[int, ...] = ()
    before_reply: tuple[int, ...] = ()
    reply_prompt: tuple[int, ...] = ()
    respells_spaces: bool = False
    decoder_start: int | None = None
    placeholders: tuple[int, ...] = ()
    texts: dict[str, str] = field(default_factory=dict, compare=False)
    number: int | None = field(default=None, compare=False)  # of its `tokenizer` event

    @functools.cached_property
    def _table(self) -> np.ndarray:
        anchors = {marker.ids[marker.anchor] for marker in self.markers}
        sets = {SPECIAL: self.special, SPACE: self.spaces, STOP: self.stops, ENDS_TURN: self.turn_ends, ANCHOR: anchors}
        # The first and last entries stand for all ids below and above the rest.
        table = np.zeros(max((max(ids) for ids in sets.values() if ids), default=0) + 3, np.uint8)
        for bit, ids in sets.items():
            table[np.fromiter(ids, np.intp) + 1] |= bit
        return table

    @property
    def has_special_headers(self) -> bool:
        return any(marker.ids[marker.anchor] in self.special for marker in self.markers)

    def fits(self, embeddings: int | None) -> bool:
        """Whether it is a tokenizer's, and of the size of a model's embedding."""
        if self.size is None:
            return False
        if embeddings is None:
            return True
        return (1 - SIZE_SLACK) * self.size <= embeddings <= (1 + SIZE_SLACK) * self.size + MOST_SPARE_ROWS

    def kinds(self, tokens: np.ndarray) -> np.ndarray:
        """The bits of each token."""
        return self._table.take(np.add(tokens, 1, dtype=np.intp), mode="clip")

    def text_of(self, token: int | None) -> str:
        return self.texts.get(str(token), f"<id {token}>")


def _ids(*values: Any) -> frozenset[int]:
    return frozenset(value for value in values if type(value) is int and 0 <= value < _LARGEST_ID)


def _markers(event: Tokenizer, special: frozenset[int]) -> tuple[Marker, ...]:
    found: dict[tuple[int, ...], Marker] = {}
    for marker in event.markers[:_MOST_MARKERS]:
        ids = tuple(marker.ids)
        if 0 < len(ids) <= LONGEST_MARKER and _ids(*ids) == set(ids):
            # In most vocabularies a larger id is a rarer token.
            anchor = next((at for at, token in enumerate(ids) if token in special), ids.index(max(ids)))
            role = UNKNOWN if marker.unknown else role_named(marker.role) or TOOL
            found.setdefault(ids, Marker(str(marker.role), role, ids, anchor))
    return tuple(sorted(found.values(), key=lambda marker: -len(marker.ids)))


def _from_tokenizer(event: Tokenizer, model_stops: frozenset[int]) -> Vocabulary:
    special = _ids(*event.special)
    markers = _markers(event, special)
    endings = special | _ids(*event.endings)
    # A model's configuration often keeps the default ids of another tokenizer.
    stops = _ids(event.eos, event.terminator) | (model_stops & endings) - _ids(event.bos)
    stops -= {marker.ids[0] for marker in markers}
    return Vocabulary(
        **{name: getattr(event, name) for name in ("size", "bos", "eos", "pad", "mask", "terminator", "call", "texts")},
        frame=tuple(event.frame or ()),
        stops=stops,
        turn_ends=stops | _ids(*event.turn_ends),
        special=special | stops,
        spaces=_ids(*event.blank) - special,
        markers=markers,
        respells_spaces=event.respells_spaces,
        markers_from_rows=event.markers_from_rows,
        blocks=tuple(event.blocks[:_MOST_MARKERS]),
        opening=tuple(event.opening[:LONGEST_MARKER]),
        before_reply=tuple(event.before_reply[:LONGEST_MARKER]),
        reply_prompt=tuple(event.reply_prompt[: 2 * LONGEST_MARKER]),
        number=event.id,
    )


def _with_model_ids(vocabulary: Vocabulary, models: list[Model]) -> Vocabulary:
    starts = _ids(*{model.decoder_start for model in models})
    placeholders = _ids(*{token for model in models for token in model.placeholders})
    return replace(
        vocabulary,
        decoder_start=min(starts, default=None),
        special=vocabulary.special | starts,
        placeholders=tuple(sorted(placeholders)[:_MOST_MARKERS]),
    )


@derived
def vocabularies(run: Run) -> dict[tuple[int, int], Vocabulary]:
    """By rank and pass id. Equal vocabularies are one object."""
    models = run.all(Model)
    stops = _ids(*{token for model in models for token in model.stop})
    starts = _ids(*{token for model in models for token in model.start})
    bare = Vocabulary(bos=min(starts, default=None), eos=min(stops, default=None), stops=stops, special=stops | starts)
    bare = _with_model_ids(bare, models)
    distinct: dict[Vocabulary, Vocabulary] = {}
    described: dict[tuple[int, int | None], Vocabulary] = {}
    for event in run.all(Tokenizer):
        vocabulary = _with_model_ids(_from_tokenizer(event, stops), models)
        described[event.rank, event.id] = distinct.setdefault(vocabulary, vocabulary)
    return {key: described.get((each.rank, each.info.tokenizer), bare) for key, each in passes(run).items()}


@functools.lru_cache(4)
def load_tokenizer(text: str) -> Any:
    """A tokenizer of the `tokenizers` library that neither pads nor truncates; None if it does not load."""
    from tokenizers import Tokenizer as Loadable

    try:
        loaded: Any = Loadable.from_str(text)
        if hasattr(loaded, "compile"):  # from 1.0 on, only what that gives can encode and decode
            loaded.padding = loaded.truncation = None
            return loaded.compile()
        loaded.no_padding()
        loaded.no_truncation()
        return loaded
    except KeyboardInterrupt, SystemExit:
        raise
    except BaseException:  # the library raises bare exceptions, and panics
        return None
