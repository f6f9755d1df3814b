"""Gives each tokenizer of a run its role markers, and puts the user's `--tokenizer` in the place of the job's."""

import json
from collections.abc import Mapping
from typing import Any

from ranktrace.format.events import Event, Model, PassBegan, Template, Tokenizer, TokenizerFile, TokenizerFolder
from ranktrace.format.tables import ENDING_NAME
from ranktrace_analyzer.derived.tokens.vocabulary import Vocabulary, load_tokenizer
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.interpreting.markers import Codec, partial_codec, whole_codec, with_markers
from ranktrace_analyzer.interpreting.row_markers import sampled_rows, shows_markers, with_row_markers
from ranktrace_analyzer.interpreting.tokenizer_files import special_tokens
from ranktrace_analyzer.reading.events import WrongKeyError, changed, read_event
from ranktrace_analyzer.reading.processes import Process, ProcessView
from ranktrace_analyzer.reading.run import Run, derived

_LONGEST_RENDERING, _MOST_PIECES = 2**15, 2**12  # far above any real template's; a forged one would take hours


def describe_tokenizer(run: Run, files: dict[str, Any], roles: Mapping[str, str]) -> list[Event]:
    """The events for what `read_tokenizer` gave."""
    try:
        texts = read_event(
            Template, {"id": 0, "renderings": files["renderings"], "added": files["special"], "pieces": {}}
        )
        file = read_event(TokenizerFile, {"id": 0, "json": files["json"]})
    except KeyError, WrongKeyError:
        raise RanktraceError("the tokenizer that was recorded with --tokenizer is damaged") from None
    if (tokenizer := load_tokenizer(file.json)) is None:
        raise RanktraceError("the `tokenizers` library cannot load the tokenizer that --tokenizer names")
    ids = {name: tokenizer.token_to_id(texts.added.get(name, "")) for name in ("bos", "eos", "pad", "mask", "sep")}
    special = {token for name, token in ids.items() if token is not None and name != "mask"}
    added = tokenizer.get_added_tokens_decoder().items()
    endings = {token for token, entry in added if entry.special and ENDING_NAME.search(entry.content)} - special
    names = {str(token): tokenizer.id_to_token(token) for token in sorted(special | endings)}
    event = Tokenizer(
        0, tokenizer.get_vocab_size(), **ids, special=sorted(special), texts=names, endings=sorted(endings)
    )
    codec = whole_codec(tokenizer)
    event = with_markers(event, codec, _bounded(texts).renderings, roles)
    rows = [] if roles else sampled_rows(run, run.ranks[0], None)
    return [event if shows_markers(event, rows) else with_row_markers(event, codec, rows), file]


def tokenizer_in_folder(run: Run, roles: Mapping[str, str]) -> list[Event]:
    """For a job with a tokenizer class of its own: the one beside its model, if that fits its embedding."""
    folders = run.processes[run.ranks[0]].all(TokenizerFolder)
    if not folders or run.all(Tokenizer):
        return []
    try:
        special = special_tokens(json.loads(folders[0].config))
        special.pop("pad", None)  # such a job chooses its own
        files = {"json": folders[0].json, "special": special, "renderings": {}}
        events: list[Any] = describe_tokenizer(run, files, roles)
    except RanktraceError, ValueError, TypeError, KeyError, AttributeError, RecursionError:
        return []
    sizes = [model.embeddings for model in run.all(Model)] or [None]
    return events if any(map(Vocabulary(events[0].size).fits, sizes)) else []


def _bounded(template: Template) -> Template:
    renderings = {name: text for name, text in template.renderings.items() if len(text) <= _LONGEST_RENDERING}
    is_small = len(template.pieces) + len(template.added) <= _MOST_PIECES
    return changed(template, renderings=renderings) if is_small else Template(template.id, {}, {}, {})


def _likeness(event: Tokenizer) -> tuple[Any, ...]:
    return event.id, event.size, event.eos


@derived
def _files(run: Run) -> dict[tuple[Any, ...], str]:
    """Only the first rank stores them."""
    described = {(event.rank, event.id): event for event in run.all(Tokenizer)}
    return {
        _likeness(own): file.json for file in run.all(TokenizerFile) if (own := described.get((file.rank, file.id)))
    }


class Learner:
    """Learns once for all the ranks that have one tokenizer."""

    def __init__(self, run: Run, roles: Mapping[str, str]) -> None:
        self._run, self._roles = run, roles
        self._learnt: dict[str, Tokenizer] = {}

    def _codec(self, event: Tokenizer, template: Template | None) -> Codec | None:
        text = _files(self._run).get(_likeness(event))
        if text is not None and (tokenizer := load_tokenizer(text)) is not None:
            return whole_codec(tokenizer)
        return None if template is None else partial_codec(template)

    def _marked(self, event: Tokenizer, template: Template | None) -> Tokenizer:
        if (codec := self._codec(event, template)) is None:
            return event
        if template is not None or self._roles:
            event = with_markers(event, codec, template.renderings if template else {}, self._roles)
        rows = sampled_rows(self._run, self._run.ranks[0], event.id) if codec.is_exact and not self._roles else []
        return event if shows_markers(event, rows) else with_row_markers(event, codec, rows)

    def learn(self, event: Tokenizer, template: Template | None) -> Tokenizer:
        if event.markers and not self._roles:  # format 1 has them already
            return event
        key, template = repr((event, template)), template and _bounded(template)
        if key not in self._learnt:
            self._learnt[key] = self._marked(event, template)
        return changed(self._learnt[key], time=event.time)


class WithMarkers(ProcessView):
    def __init__(self, inner: Process, learner: Learner) -> None:
        super().__init__(inner)
        self._learner = learner
        self._tokenizers: list[Any] | None = None

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        if kind is not Tokenizer:
            return self.inner.all(kind)
        if self._tokenizers is None:
            templates = {template.id: template for template in self.inner.all(Template)}
            self._tokenizers = [self._learner.learn(own, templates.get(own.id)) for own in self.inner.all(Tokenizer)]
        return self._tokenizers


class WithTokenizer(ProcessView):
    def __init__(self, inner: Process, events: list[Event]) -> None:
        super().__init__(inner)
        self.kinds = list(dict.fromkeys([*inner.kinds, *map(type, events)]))
        self._events: dict[type, list[Any]] = {TokenizerFile: [], Template: []}
        self._events |= {type(event): [changed(event, time=inner.info.started)] for event in events}
        self._events[PassBegan] = [changed(began, tokenizer=0) for began in inner.all(PassBegan)]

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        return self._events[kind] if kind in self._events else self.inner.all(kind)
