"""What a bundle keeps of one process's events, by the privacy that the format declares for each key."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

from ranktrace.format.events import (
    EVENTS,
    Attribute,
    Event,
    Frame,
    Local,
    Model,
    PassBegan,
    Probe,
    ProcessInfo,
    Raised,
    RandomStates,
    ResultMade,
    RoleMarker,
    SamplerLayer,
    Scoring,
    Slice,
    Source,
    Stall,
    Structure,
    Template,
    Tokenizer,
    TokenizerFile,
    TokenizerFolder,
)
from ranktrace.format.tables import FORMAT_VERSION, Privacy
from ranktrace_analyzer.derived.loaders.epochs import epoch_of_pass
from ranktrace_analyzer.derived.loaders.layout import from_slices
from ranktrace_analyzer.derived.ranks.failures import has_failed
from ranktrace_analyzer.derived.results.origins import result_keys
from ranktrace_analyzer.derived.samples.indices import fetched_indices
from ranktrace_analyzer.derived.tokens.conventions import labellings
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.keys import keys_of
from ranktrace_analyzer.reading.processes import Process
from ranktrace_analyzer.redaction.names import field_names, public_paths, public_role, public_roles
from ranktrace_analyzer.redaction.scope import Scope

Keys = dict[str, Any]

SMALL_SEED = 100_000  # a larger one may be a digest or a time
_FEWEST_COMPARED = 16  # values; fewer may equal a field by chance
_SETTING = re.compile(
    r"(_*(batch|size|bsz|max|min|len|length|tokens|capacity|budget|bins?|packs?|steps?|num|n|samples|replicas|world"
    r"|ranks?|gpus|epoch|drop|last|shuffle|per|packing|global|micro|seq))+"
)


def _sampler(summary: Local) -> Local:
    """Its switches, how long its lists are, and those of its numbers that are named as settings."""
    attributes = {}
    for name, own in summary.attributes.items():
        if own.value is not None and (type(own.value) is bool or _SETTING.fullmatch(name)):
            attributes[name] = Attribute(own.type, value=own.value)
        elif own.length is not None and own.type != "str" and name.isidentifier():
            attributes[name] = Attribute(own.type, length=own.length)
    return Local(summary.type, sampler=True, attributes=attributes)


def _locals(summaries: dict[str, Local]) -> dict[str, Local]:
    """Those that a rule reads: conversations, and samplers with the empty lists beside them."""
    has_sampler = any(summary.sampler for summary in summaries.values())
    public = {}
    for name, summary in summaries.items():
        if summary.sampler:
            public[name] = _sampler(summary)
        elif summary.roles is not None:
            public[name] = Local(summary.type, roles=public_roles(summary.roles))
        elif has_sampler and summary.length == 0 and summary.type != "str":
            public[name] = Local(summary.type, length=0)
    return public


def _type_name(dtype: str) -> str:
    """numpy names a type of text by its longest value, and a record by its fields."""
    return dtype if dtype.isidentifier() else "array"


class PublicEvents:
    """`by_kind` holds the events. `structures` gives the new id of each structure, since some become equal."""

    def __init__(self, scope: Scope, process: Process, rank: int | None) -> None:
        self._scope, self._run, self._process, self._rank = scope, scope.run, process, rank
        self._reducers: dict[type, Callable[[Any], Keys]] = {
            ProcessInfo: self._identity,
            PassBegan: self._pass,
            SamplerLayer: self._sampler_layer,
            Structure: self._structure,
            Probe: self._loss,
            Scoring: self._scoring,
            RoleMarker: lambda marker: {"role": public_role(marker.role)},
            Tokenizer: self._tokenizer,
            RandomStates: self._random,
            ResultMade: self._result,
            Frame: self._frame,
            Raised: self._failure,
        }
        self._role_paths: dict[str, str] = {}  # of the fields that hold tokens, labels or classes
        self._mask_paths: dict[str, str] = {}
        self._usual_relations = _usual_relations(process.all(Probe))
        self.structures: dict[int, int] = {}
        self.by_kind = {kind: self._of_kind(kind) for kind in EVENTS.values() if self._is_kept(kind)}

    def _is_kept(self, kind: type[Event]) -> bool:
        if kind not in self._process.kinds or kind in (Template, TokenizerFile, TokenizerFolder, Source):
            return False
        if kind is Slice:  # a job may also cut a batch to a size that its values decide
            return from_slices(self._run) is not None
        if kind is Stall:  # where a run paused says something only if it did not end well
            all_ended = all(process.ended for process in self._run.processes.values())
            return not all_ended or has_failed(self._run) or bool(self._run.all(Raised))
        return True

    def _of_kind(self, kind: type[Event]) -> list[Any]:
        events: list[Any] = self._process.all(kind)
        if kind is ProcessInfo:
            events = [changed(self._process.info, time=events[0].time)]
        elif kind is ResultMade:  # the other text files are the job's logs and settings
            events = [each for each in events if not each.file or (self._rank or 0, each.id) in result_keys(self._run)]
        public = [changed(self._public(event), time=event.time - self._scope.start) for event in events]
        return self._distinct(public) if kind is Structure else public

    def _distinct(self, structures: list[Structure]) -> list[Structure]:
        distinct: dict[str, Structure] = {}
        for structure in structures:
            form = repr(changed(structure, id=0))
            self.structures[structure.id] = distinct.setdefault(form, changed(structure, id=len(distinct))).id
        return list(distinct.values())

    def _public(self, event: Any) -> Any:
        """A key that is left out gets its default."""
        declaration = event.__class__
        reducer = self._reducers.get(declaration)
        reduced, public = reducer(event) if reducer else {}, {}
        for name, key in keys_of(declaration).items():
            value = getattr(event, name)
            if key.privacy is Privacy.REDUCED and name in reduced:
                public[name] = reduced[name]
            elif key.privacy in (Privacy.PUBLIC, Privacy.LOSS):
                public[name] = self._inside(value)
            elif key.privacy is Privacy.TIME:
                public[name] = value - self._scope.start
            elif key.privacy is Privacy.RENAMED:
                public[name] = self._scope.renamed(name, value)
        return declaration(**public)

    def _inside(self, value: Any) -> Any:
        """A public key may hold objects whose own keys are not."""
        if type(value) is list and value and dataclasses.is_dataclass(value[0]):
            return [self._public(each) for each in value]
        return self._public(value) if dataclasses.is_dataclass(value) else value

    def _identity(self, event: ProcessInfo) -> Keys:
        scope = self._scope
        return {
            "format": FORMAT_VERSION,
            "run": scope.run_id,
            "run_named": True,
            "launch": scope.launch(event.launch),
            "id_field": event.id_field and "id",
            "keyed": scope.key,
            "redacted": True,
        }

    def _pass(self, event: PassBegan) -> Keys:
        epoch = epoch_of_pass(self._run).get((self._rank, event.id)) if self._rank is not None else None
        labelling = labellings(self._run).get(epoch.loader) if epoch else None
        return {"convention": labelling.convention} if labelling else {}

    def _sampler_layer(self, layer: SamplerLayer) -> Keys:
        settings = dict(layer.settings)
        if abs(settings.get("seed", 0)) >= SMALL_SEED:
            settings["seed"] = self._scope.renamed("seed", settings["seed"]) or 0
        return {"settings": settings}

    def _structure(self, event: Structure) -> Keys:
        paths = defaultdict(str, public_paths(self._run, event, self._scope.number))
        streams = []
        for own in event.streams:
            named = {role: paths[path] for role, path in vars(own).items() if isinstance(path, str)}
            named.pop("tower", None)
            streams.append(dataclasses.replace(own, **named, spare=[]))  # type: ignore[arg-type]
        roles = [path for own in event.streams for path in (own.tokens, own.labels, own.shift_labels)]
        self._role_paths |= {path: paths[path] for path in (*roles, event.class_label) if path is not None}
        self._mask_paths |= {path: paths[path] for own in event.streams for path in (own.loss_mask, own.mask) if path}
        return {
            "id": event.id,
            "containers": {paths[path]: kind for path, kind in event.containers.items()},
            "fields": [(paths[path], _type_name(dtype), dimensions) for path, dtype, dimensions in event.fields],
            "streams": streams,
            "class_label": None if event.class_label is None else paths[event.class_label],
            "in_code": sorted(field_names(self._run).intersection(event.in_code)),
        }

    def _loss(self, event: Probe) -> Keys:
        usual = self._usual_relations[event.pass_id, event.given_to]
        is_long = event.size is None or event.size >= _FEWEST_COMPARED
        relations = {
            self._role_paths[path]: how
            for path, how in event.relations.items()
            if path in self._role_paths and (is_long or (path, how) in usual)
        }
        return {"relations": relations}

    def _scoring(self, event: Scoring) -> Keys:
        paths = self._role_paths | self._mask_paths
        kinds = {"masks": event.masks, "labels": event.labels}
        return {key: {paths[path]: own[path] for path in own if path in paths} for key, own in kinds.items()}

    def _tokenizer(self, event: Tokenizer) -> Keys:
        stops = {token for model in self._run.all(Model) for token in model.stop}
        endings = [token for token in event.endings if token in stops]
        named = {*event.special, *event.blank, *endings}
        named.update(token for marker in event.markers for token in marker.ids)
        return {
            "endings": endings,
            "texts": {key: event.texts[key] for key in map(str, sorted(named)) if key in event.texts},
        }

    def _random(self, event: RandomStates) -> Keys:
        generators = event.generators.items()
        return {"generators": {name: (self._scope.renamed("state", own), moved) for name, (own, moved) in generators}}

    def _result(self, event: ResultMade) -> Keys:
        is_the_jobs_own = event.how in ("saved", "named")
        return {"name": f"{event.how} result" if is_the_jobs_own else event.name}

    def _frame(self, frame: Frame) -> Keys:
        public = {"file": PureWindowsPath(frame.file).name}  # a Windows path splits at either slash
        return public | {"locals": _locals(frame.locals)}

    def _failure(self, event: Raised) -> Keys:
        samples = [] if self._rank is None else fetched_indices(self._run, self._rank, event)
        # An inner dataset may have been asked for a record number.
        return {"samples": samples, "index": event.index if event.index in samples else None}


def _usual_relations(probes: list[Probe]) -> dict[tuple[int, str], set[tuple[str, str]]]:
    """By pass and receiver: the relations that every probed batch shows. The others held by chance."""
    by_batch: dict[tuple[int, str], dict[int, set[tuple[str, str]]]] = defaultdict(lambda: defaultdict(set))
    for probe in probes:
        by_batch[probe.pass_id, probe.given_to][probe.batch].update(probe.relations.items())
    return {key: set.intersection(*batches.values()) for key, batches in by_batch.items()}
