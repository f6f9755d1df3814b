"""A run's settings and the structure of its batches, as plain dicts for deepdiff."""

from typing import Any

from deepdiff import DeepDiff

from ranktrace.format.events import Mesh, Model, Tokenizer
from ranktrace_analyzer.derived.loaders.epochs import Loader, used_loaders
from ranktrace_analyzer.derived.loaders.layout import CLAIMED_RANK
from ranktrace_analyzer.derived.loaders.structures import structures_of
from ranktrace_analyzer.findings.differences import Setting
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.redaction.events import SMALL_SEED

Facts = dict[str, Any]

_SPECIAL = ("size", "bos", "eos", "pad", "terminator")


def _loader(loader: Loader, by_digest: bool) -> Facts:
    info = loader.first.info
    facts: Facts = {name: getattr(info, name) for name in ("length", "batch_size", "drop_last", "workers")}
    facts |= {"datasets": [root.kind for root in info.roots], "epochs": len(loader.epochs)}
    facts["samplers"] = " > ".join(layer.kind for layer in info.chain)
    for layer in info.chain:
        own: Facts = {name: value for name, value in layer.settings.items() if name not in CLAIMED_RANK}
        if not by_digest and abs(own.get("seed", 0)) >= SMALL_SEED:
            own["seed"] = "(hidden)"
        facts.setdefault(layer.kind, own)
    return facts


def settings_of(run: Run, by_digest: bool) -> Facts:
    first = run.processes[run.ranks[0]]
    models = [event for event in first.all(Model) if event.inner == event.id]
    facts: Facts = {"ranks": run.world, "layout": run.stated_layout, "versions": run.info.versions}
    for mesh in first.all(Mesh)[:1]:
        facts["mesh"] = dict(zip(mesh.names, mesh.shape))
    for model in models[:1]:
        facts["model"] = {"class": model.kind, "embeddings": model.embeddings, "stop": model.stop}
    for tokenizer in first.all(Tokenizer)[:1]:
        facts["tokenizer"] = {name: getattr(tokenizer, name) for name in _SPECIAL}
        known = (marker for marker in tokenizer.markers if not marker.unknown)
        facts["tokenizer"]["markers"] = {marker.role: str(marker.ids) for marker in known}
    return facts | {loader.name: _loader(loader, by_digest) for loader in used_loaders(run)}


def structure_of(run: Run, loader: Loader) -> Facts | None:
    """Each field's type and number of dimensions. Sizes vary with the batch, so they are left out."""
    kinds: dict[str, set[str]] = {}
    for use in structures_of(run, loader):
        for path, kind in use.structure.containers.items():
            kinds.setdefault(path, set()).add(kind)
        for path, dtype, dimensions in use.structure.fields:
            kinds.setdefault(path, set()).add(f"{dtype}, {dimensions}-d")
    return {path or "the batch": " or ".join(sorted(own)) for path, own in kinds.items()} or None


def changes(a: Facts, b: Facts) -> list[Setting]:
    """By dotted name, in the order of A's facts."""
    flat_a, flat_b = _flat(a), _flat(b)
    # With the same keys on both sides, deepdiff never gives up and calls the whole dict changed.
    absent = dict.fromkeys(flat_a | flat_b)
    found = DeepDiff(absent | flat_a, absent | flat_b, view="tree")
    names = {level.path(output_format="list")[0] for levels in found.values() for level in levels}
    return [Setting(name, flat_a.get(name), flat_b.get(name)) for name in absent if name in names]


def _flat(facts: Facts, prefix: str = "") -> Facts:
    found: Facts = {}
    for name, value in facts.items():
        found |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return found
