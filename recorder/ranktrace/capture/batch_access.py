"""Finds where a failing frame's code mentions the last batch. Names are looked up, and nothing is evaluated."""

import linecache
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ranktrace.runtime.recording import BatchRef
from ranktrace.tensors.containers import attributes_of, entries_of, mapping_of

_MENTION = re.compile(r"""(\*\*)?([A-Za-z_][\w.]*)(?:[\[(]["']([^"']+)["'])?""")
_SEQUENCES = {"list", "tuple", "namedtuple"}


def _is_batch(value: Any, batch: BatchRef) -> bool:
    found, kind = entries_of(value), batch.containers.get("")
    if found is None or (found[0] != kind and not {found[0], kind} <= _SEQUENCES):
        return False
    names = {str(key) for key, _ in found[1] if isinstance(key, (str, int))}
    delivered = {path.partition(".")[0] for path in (*batch.containers, *batch.paths) if path}
    # A step may have popped fields, or added some.
    return names == delivered or (kind == "dict" and 2 * len(names & delivered) >= len(names) > 0)


def batch_uses(frame: FrameType, batch: BatchRef) -> Iterator[tuple[int, bool, str, str]]:
    for line in sorted({line for *_, line in frame.f_code.co_lines() if line}):
        for stars, dotted, key in _MENTION.findall(linecache.getline(frame.f_code.co_filename, line)):
            name, *attributes = dotted.split(".")
            value = frame.f_locals.get(name, frame.f_globals.get(name))
            while attributes and not _is_batch(value, batch):
                name = attributes.pop(0)
                value = attributes_of(value).get(name, dict.get(mapping_of(value) or {}, name))
            if _is_batch(value, batch):
                yield line, bool(stars), ".".join(attributes), key
