"""Reads the roles, and nothing else, of conversation-shaped values."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from ranktrace.format.arrow import build
from ranktrace.runtime.recording import Recording
from ranktrace.tensors.containers import mapping_of

_TURN_KEYS = (("role", "content"), ("from", "value"), ("role", "tool_calls"))
_LONGEST_ROLE = 20
_CHUNK = 50_000


def _role_of(turn: Any) -> str | None:
    if type(turn) is not dict:
        return None
    for role_key, text_key in _TURN_KEYS:
        if text_key in turn and isinstance(role := turn.get(role_key), str):
            if turn.get("tool_calls") or turn.get("function_call"):
                return "tool_call"
            # Anything else in a role's place is more likely text than a role.
            return role if len(role) <= _LONGEST_ROLE and role.replace("-", "_").isidentifier() else "?"
    return None


def roles_of(value: Any) -> str | None:
    """The roles of a list of turns, joined by commas; None if it is anything else."""
    if type(value) not in (list, tuple) or not value or _role_of(value[0]) is None:
        return None
    return ",".join(_role_of(turn) or "?" for turn in value)


def roles_in(record: Any) -> str | None:
    """The roles of a conversation, or of the conversation that a record holds."""
    mapping = mapping_of(record)
    if mapping is None:
        return roles_of(record)
    found = {key: roles for key, value in dict.items(mapping) if (roles := roles_of(value))}
    if "prompt" in found:  # the reply is in another field, or is yet to be generated
        return f"{found['prompt']},{found.get('completion') or found.get('chosen') or '...'}"
    return next(iter(found.values()), None)


def id_of(record: Any, key: str | None) -> str | None:
    value = dict.get(mapping_of(record) or {}, key)
    return str(value) if isinstance(value, (str, int)) else None


def record_conversations(recording: Recording, name: str, records: Iterable[Any], id_key: str | None) -> None:
    if isinstance(records, Iterator):
        raise TypeError("ranktrace.records needs a list or a dataset, not an iterator")
    found = ((index, id_of(record, id_key), roles_in(record)) for index, record in enumerate(records))
    while chunk := list(itertools.islice(found, _CHUNK)):
        indices, ids, roles = zip(*chunk)
        batch = build("records", len(chunk), {"name": [name] * len(chunk), "index": indices, "id": ids, "roles": roles})
        recording.put(("records", batch), batch.nbytes)
