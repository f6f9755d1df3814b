"""What a bundle keeps of one process's events, by the privacy that the format declares for each key."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any, get_args, is_typeddict

from ranktrace.format import events as declared
from ranktrace.format.keys import keys_of
from ranktrace.format.privacy import Privacy
from ranktrace.format.tables import FORMAT_VERSION
from ranktrace_analyzer.derived.loaders.epochs import epoch_of_pass
from ranktrace_analyzer.derived.ranks.failures import has_failed
from ranktrace_analyzer.derived.samples.indices import fetched_indices
from ranktrace_analyzer.derived.tokens.conventions import labellings
from ranktrace_analyzer.reading.processes import Event, Process
from ranktrace_analyzer.redaction.names import field_names, public_paths, public_role, public_roles
from ranktrace_analyzer.redaction.scope import Scope

SMALL_SEED = 100_000  # a larger one may be a digest or a time
_FEWEST_COMPARED = 16  # values; fewer may equal a field by chance
_SETTING = re.compile(
    r"(_*(batch|size|bsz|max|min|len|length|tokens|capacity|budget|bins?|packs?|steps?|num|n|samples|replicas|world"
    r"|ranks?|gpus|epoch|drop|last|shuffle|per|packing|global|micro|seq))+"
)


def _keep(event: Event, *keys: str) -> Event:
    return {key: event[key] for key in keys if key in event}


def _sampler(summary: Event) -> Event:
    """Its switches, how long its lists are, and those of its numbers that are named as settings."""
    attributes = {}
    for name, own in summary.get("attributes", {}).items():
        if "value" in own and (type(own["value"]) is bool or _SETTING.fullmatch(name)):
            attributes[name] = _keep(own, "type", "value")
        elif "length" in own and own["type"] != "str" and name.isidentifier():
            attributes[name] = _keep(own, "type", "length")
    return _keep(summary, "type", "sampler") | {"attributes": attributes}


def _locals(summaries: dict[str, Event]) -> dict[str, Event]:
    """Those that a rule reads: conversations, and samplers with the empty lists beside them."""
    has_sampler = any(summary.get("sampler") for summary in summaries.values())
    public = {}
    for name, summary in summaries.items():
        if summary.get("sampler"):
            public[name] = _sampler(summary)
        elif "roles" in summary:
            public[name] = {"type": summary["type"], "roles": public_roles(summary["roles"])}
        elif has_sampler and summary.get("length") == 0 and summary["type"] != "str":
            public[name] = _keep(summary, "type", "length")
    return public


def _type_name(dtype: str) -> str:
    """numpy names a type of text by its longest value, and a record by its fields."""
    return dtype if dtype.isidentifier() else "array"


class PublicEvents:
    """`by_kind` holds the events. `structures` gives the new id of each structure, since some become equal."""

    def __init__(self, scope: Scope, process: Process, rank: int | None) -> None:
        self._scope, self._run, self._process, self._rank = scope, scope.run, process, rank
        self._reducers: dict[type, Callable[[Event], Event]] = {
            declared.Process: self._identity,
            declared.Pass: self._pass,
            declared.SamplerLayer: self._sampler_layer,
            declared.Structure: self._structure,
            declared.Loss: self._loss,
            declared.Marker: lambda marker: {"role": public_role(marker["role"])},
            declared.Tokenizer: self._tokenizer,
            declared.Random: self._random,
            declared.Result: self._result,
            declared.Frame: self._frame,
            declared.Failure: self._failure,
        }
        self._role_paths: dict[str, str] = {}  # of the fields that hold tokens, labels or classes
        self._usual_relations = _usual_relations(process.events("loss"))
        self.structures: dict[int, int] = {}
        self.by_kind = {kind: self._of_kind(kind) for kind in declared.EVENTS if self._is_kept(kind)}

    def _is_kept(self, kind: str) -> bool:
        if kind == "stall":  # where a run paused says something only if it did not end well
            ended_well = all(process.ended for process in self._run.processes.values()) and not has_failed(self._run)
            return kind in self._process.kinds and not (ended_well and not self._run.events("failure"))
        return kind in self._process.kinds and kind != "tokenizer-file"

    def _of_kind(self, kind: str) -> list[Event]:
        events = self._process.events(kind)
        if kind == "process":
            events = [self._process.info | {"time": events[0]["time"]}]
        public = [self._public(declared.EVENTS[kind], event) for event in events]
        for event, own in zip(events, public):
            own["time"] = event["time"] - self._scope.start
        return self._distinct(public) if kind == "structure" else public

    def _distinct(self, structures: list[Event]) -> list[Event]:
        distinct: dict[str, Event] = {}
        for structure in structures:
            form = repr({key: value for key, value in structure.items() if key not in ("id", "time")})
            self.structures[structure["id"]] = distinct.setdefault(form, structure | {"id": len(distinct)})["id"]
        return list(distinct.values())

    def _public(self, declaration: type, event: Event) -> Event:
        reducer = self._reducers.get(declaration)
        reduced, public = reducer(event) if reducer else {}, {}
        for name, key in keys_of(declaration).items():
            if key.privacy is Privacy.REDUCED and name in reduced:
                public[name] = reduced[name]
            elif name not in event:
                continue
            elif key.privacy is Privacy.PUBLIC:
                public[name] = self._inside(key.type, event[name])
            elif key.privacy is Privacy.TIME:
                public[name] = event[name] - self._scope.start
            elif key.privacy is Privacy.RENAMED:
                public[name] = self._scope.renamed(name, event[name])
        return public

    def _inside(self, hint: Any, value: Any) -> Any:
        """A public key may hold objects whose own keys are not."""
        part = _part_of(hint)
        if part is None or value is None:
            return value
        return [self._public(part, each) for each in value] if type(value) is list else self._public(part, value)

    def _identity(self, event: Event) -> Event:
        scope = self._scope
        return {
            "format": FORMAT_VERSION,
            "run": scope.run_id,
            "run_named": True,
            "launch": scope.launch(event["launch"]),
            "id_field": event["id_field"] and "id",
            "keyed": scope.key,
            "redacted": True,
        }

    def _pass(self, event: Event) -> Event:
        epoch = epoch_of_pass(self._run).get((self._rank, event["id"])) if self._rank is not None else None
        labelling = labellings(self._run).get(epoch.loader) if epoch else None
        return {"convention": labelling.convention} if labelling else {}

    def _sampler_layer(self, layer: Event) -> Event:
        settings = dict(layer["settings"])
        if abs(settings.get("seed", 0)) >= SMALL_SEED:
            settings["seed"] = self._scope.renamed("seed", settings["seed"])
        return {"settings": settings}

    def _structure(self, event: Event) -> Event:
        paths = defaultdict(str, public_paths(self._run, event, self._scope.number))
        streams = [
            {
                role: own[role] if role == "side" else paths[own[role]]
                for role in keys_of(declared.Stream)
                if role in own
            }
            for own in event["streams"]
        ]
        roles = [own.get(role) for own in event["streams"] for role in ("tokens", "labels", "shift_labels")]
        self._role_paths |= {path: paths[path] for path in (*roles, event["class_label"]) if path is not None}
        return {
            "id": event["id"],
            "containers": {paths[path]: kind for path, kind in event["containers"].items()},
            "fields": [[paths[path], _type_name(dtype), dimensions] for path, dtype, dimensions in event["fields"]],
            "streams": streams,
            "class_label": None if event["class_label"] is None else paths[event["class_label"]],
            "in_code": sorted(field_names(self._run).intersection(event.get("in_code", ()))),
        }

    def _loss(self, event: Event) -> Event:
        usual = self._usual_relations[event["pass_id"], event["given_to"]]
        is_long = event.get("size", _FEWEST_COMPARED) >= _FEWEST_COMPARED
        relations = {
            self._role_paths[path]: how
            for path, how in event["relations"].items()
            if path in self._role_paths and (is_long or (path, how) in usual)
        }
        return {"relations": relations}

    def _tokenizer(self, event: Event) -> Event:
        stops = {token for model in self._run.events("model") for token in model["stop"]}
        endings = [token for token in event.get("endings", ()) if token in stops]
        named = {*event["special"], *event["blank"], *endings}
        named.update(token for marker in event["markers"] for token in marker["ids"])
        return {"endings": endings, "texts": _keep(event["texts"], *map(str, sorted(named)))}

    def _random(self, event: Event) -> Event:
        generators = event["generators"].items()
        return {"generators": {name: [self._scope.renamed("state", own), moved] for name, (own, moved) in generators}}

    def _result(self, event: Event) -> Event:
        is_the_jobs_own = event["how"] in ("saved", "named")
        return {"name": f"{event['how']} result" if is_the_jobs_own else event["name"]}

    def _frame(self, frame: Event) -> Event:
        public = {"file": PureWindowsPath(frame["file"]).name}  # a Windows path splits at either slash
        return public | ({"locals": _locals(frame["locals"])} if "locals" in frame else {})

    def _failure(self, event: Event) -> Event:
        samples = [] if self._rank is None else fetched_indices(self._run, self._rank, event)
        # An inner dataset may have been asked for a record number.
        return {"samples": samples, "index": event["index"] if event.get("index") in samples else None}


@functools.cache
def _part_of(hint: Any) -> type | None:
    """The declared object inside a type, if it has one."""
    return hint if is_typeddict(hint) else next(filter(None, map(_part_of, get_args(hint))), None)


def _usual_relations(probes: list[Event]) -> dict[tuple[int, str], set[tuple[str, str]]]:
    """By pass and receiver: the relations that every probed batch shows. The others held by chance."""
    by_batch: dict[tuple[int, str], dict[int, set[tuple[str, str]]]] = defaultdict(lambda: defaultdict(set))
    for probe in probes:
        by_batch[probe["pass_id"], probe["given_to"]][probe["batch"]].update(probe["relations"].items())
    return {key: set.intersection(*batches.values()) for key, batches in by_batch.items()}
