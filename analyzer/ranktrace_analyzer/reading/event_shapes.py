"""The keys and types of each event, so that a damaged or forged one is refused before any rule meets it.

A shape is a type; a tuple of choices; `[shape]` for a list, or a longer list for one of fixed length; a dict of keys,
where `?` marks one that may be absent; or `{str: shape}` for a dict with any keys.
"""

from collections.abc import Callable
from typing import Any

from ranktrace_analyzer.reading import limits

_NUMBER = (int, float)
_PLACE = [int, int]
_COUNT = range(2**63)
_RANK = range(limits.LARGEST_WORLD)
_ROOT = {"kind": str, "length": (_COUNT, None), "ordinal": int, "processed": bool}
_LOCAL = {"type": str, "value?": (int, bool), "length?": int, "sampler?": bool, "roles?": str, "id?": (str, None)}
_FRAME = {
    "file": str,
    "line": (int, None),
    "function": str,
    "library": bool,
    "source?": str,
    "locals?": {str: _LOCAL | {"attributes?": {str: _LOCAL}}},
}
_SAVED_STATE = {"step": int, "place": _PLACE, "file": int, "loader": bool, "only_weights?": bool}

SHAPES: dict[str, dict[str, Any]] = {
    "process": {
        "format": int,
        "recorder": str,
        "run": str,
        "run_named": bool,
        "launch": str,
        "restart": int,
        "started": _NUMBER,
        "rank": (_RANK, None),
        "world": range(1, limits.LARGEST_WORLD + 1),
        "in_group": bool,
        "child": bool,
        "layout": [[str, range(1, limits.LARGEST_WORLD + 1)]],
        "id_field": (str, None),
        "missing_hooks": [str],
        "versions": {str: str},
        "keyed?": int,
    },
    "pass": {
        "id": range(2**31),
        "loader": int,
        "site": str,
        "step": int,
        "phase": (str, None),
        "tokenizer": (int, None),
        "length": (_COUNT, None),
        "roots": [_ROOT],
        "view": (range(2**31), None),
        "source": str,
        "stream": bool,
        "chain": [{"kind": str, "bases": [str], "package": str, "settings": {str: (int, bool)}}],
        "batch_size": (int, None),
        "drop_last": bool,
        "workers": int,
        "skipped?": int,
        "asked?": bool,
        "feeds?": [int],
    },
    "pass-end": {"id": int, "batches": int},
    "structure": {
        "id": int,
        "containers": {str: str},
        "fields": [[str, str, int]],
        "streams": [{"tokens": str, "side": int}],
        "class_label": (str, None),
    },
    "model": {
        "id": int,
        "kind": str,
        "inner": (int, None),
        "embeddings": (int, None),
        "synced": bool,
        "replicas": ([_RANK], None),
        "peers": ([_RANK], None),
        "encoder_decoder": bool,
        "causal": bool,
        "start?": [int],
        "stop": [int],
    },
    "loss": {
        "given_to": str,
        "pass_id": int,
        "batch": int,
        "size": int,
        "relations": {str: str},
        "model?": int,
        "ignore?": int,
        "reduced?": bool,
        "classes?": int,
    },
    "tokenizer": {
        "id": int,
        "size": int,
        **dict.fromkeys(("bos", "eos", "pad", "mask", "sep", "terminator", "call"), (int, None)),
        **dict.fromkeys(("special", "blank", "turn_ends?"), [int]),
        "frame": ([int], None),
        "markers": [{"role": str, "ids": [int], "unknown?": bool}],
        "texts": {str: str},
    },
    "tokenizer-file": {"id": int, "json": str},
    "random": {"pass_id": int, "worker": int, "generators": {str: [int, bool]}},
    "filter": {
        "root": _ROOT,
        "before": _COUNT,
        "after": _COUNT,
        "removed": [int],
        "library": (str, None),
        "site": str,
        "description?": (str, None),
    },
    "mesh": {"names": [str], "shape": [range(1, limits.LARGEST_WORLD + 1)], "ranks": [_RANK]},
    "group": {"id": int, "ranks": [_RANK]},
    "result": {"id": int, "name": str, "how": str, "site": str, "place": _PLACE},
    "metric": {"kind": str, "pass_id": int, "rows": int},
    "checkpoint": _SAVED_STATE,
    "restore": _SAVED_STATE,
    "failure": {
        "how": str,
        "step": int,
        "place": _PLACE,
        "type?": str,
        "message?": str,
        "signs?": [str],
        "frames?": [_FRAME],
        "index?": (int, None),
        "misuse?": ({"how": str, "key?": str, "wanted?": [str], "count?": int}, None),
        "samples?": [int],
        "worker?": int,
    },
    "stall": {"seconds": _NUMBER, "frames": [_FRAME]},
    "gap": {"where": str, "cause": str},
    "token-cap": {"bytes": int},
}

Test = Callable[[Any], bool]
_ABSENT = object()


def _compile(shape: Any) -> Test:
    if shape is int or isinstance(shape, range):
        allowed = shape if isinstance(shape, range) else range(-(2**63), 2**64)
        return lambda value: type(value) is int and value in allowed
    if shape is None or isinstance(shape, type):
        kind = shape or type(None)
        return lambda value: type(value) is kind
    if isinstance(shape, dict) and str not in shape:
        keys = _compile_keys(shape)
        return lambda value: type(value) is dict and _misfit(value, keys) is None
    tests = [_compile(inner) for inner in (shape.values() if isinstance(shape, dict) else shape)]
    if isinstance(shape, dict):
        return lambda value: type(value) is dict and all(map(tests[0], value.values()))
    if isinstance(shape, tuple):
        return lambda value: tests[0](value) or tests[1](value)
    if len(tests) == 1:
        return lambda value: type(value) is list and all(map(tests[0], value))
    return lambda value: type(value) is list and len(value) == len(tests) and all(t(v) for t, v in zip(tests, value))


def _compile_keys(shape: dict[str, Any]) -> list[tuple[str, bool, Test]]:
    return [(key.rstrip("?"), key.endswith("?"), _compile(inner)) for key, inner in shape.items()]


def _misfit(event: dict[str, Any], keys: list[tuple[str, bool, Test]]) -> str | None:
    for key, optional, test in keys:
        value = event.get(key, _ABSENT)
        if not (optional if value is _ABSENT else test(value)):
            return key
    return None


_KEYS = {kind: _compile_keys(shape) for kind, shape in SHAPES.items()}


def wrong_key(kind: str, event: dict[str, Any]) -> str | None:
    """The first key that an event lacks, or whose value cannot be right."""
    if key := _misfit(event, _KEYS.get(kind, [])):
        return key
    if kind == "process" and (event["rank"] or 0) >= event["world"]:
        return "world"
    if kind == "failure" and event["how"] != "fetch":
        return next((key for key in ("type", "signs", "frames") if key not in event), None)
    return None
