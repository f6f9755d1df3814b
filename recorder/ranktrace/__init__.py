"""The part of ranktrace that runs inside a job. `ranktrace record` needs none of these calls."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from ranktrace.runtime import guard, state
from ranktrace.settings import VARIABLE, Settings, __version__, parse_size, size_limits

__all__ = ["__version__", "records", "results", "start"]


def start(
    folder: str | os.PathLike[str],
    *,
    run_id: str | None = None,
    roles: Mapping[str, str] | None = None,
    fields: Mapping[str, str] | None = None,
    id_field: str | None = None,
    layout: Mapping[str, int] | None = None,
    max_size: str | int | None = None,
) -> ExitStack:
    """Record this process and its children into `folder`, until exit, the end of a `with` block, or `.close()`.

    The options are those of `ranktrace record`. If a recording is already on, it goes on and this does nothing.
    """
    from ranktrace import activation

    most_bytes, token_cap = size_limits(None if max_size is None else parse_size(str(max_size)), None)
    settings = Settings(
        os.path.abspath(folder),
        run_id=run_id,
        roles=dict(roles or {}),
        fields=dict(fields or {}),
        id_field=id_field,
        layout=list((layout or {}).items()),
        max_size=most_bytes,
        token_cap=token_cap,
    )
    return activation.start(settings)


def results(name: str, values: Any, ids: Any = None) -> None:
    """Name the final predictions, one row a sample, with their dataset indices or sample ids if they have any."""
    if state.recording is not None:
        from ranktrace.capture.predictions import record_result

        columns = {"values": values} if ids is None else {"values": values, "ids": ids}
        guard.attempt(record_result, state.recording, name, "named", columns)


def records(name: str, records: Iterable[Any], id: str | None = None) -> None:
    """Name raw conversations, so that each bad one is listed. `id` is the key of a record's own id.

    Give a list or a dataset. An iterator is left unread, because reading would use it up.
    """
    if state.settings is not None or os.environ.get(VARIABLE):
        from ranktrace import activation

        activation.from_environment()  # the job may not have imported torch yet
        guard.attempt(activation.add_records, name, records, id)
