"""Brings what an earlier release wrote up to today's format, as it is read. The files are never changed.

A column that an old file lacks is read as nulls, and a narrower integer is widened, so only events need steps here.
"""

from collections.abc import Callable
from typing import Any

from ranktrace.format.tables import ENDING_NAME, FORMAT_VERSION
from ranktrace_analyzer.errors import RanktraceError

Event = dict[str, Any]


def check_format(version: Any, where: str) -> int:
    if type(version) is not int or version < 1:
        raise RanktraceError(f"{where} is damaged: it names no trace format")
    if version > FORMAT_VERSION:
        raise RanktraceError(
            f"{where} has trace format {version}, and this ranktrace reads up to format {FORMAT_VERSION}: "
            "upgrade ranktrace"
        )
    return version


def _set_endings_apart(tokenizer: Event) -> None:
    """Format 1 called an added token special for its name alone, though it might be a word of the data."""
    meant = {tokenizer[name] for name in ("bos", "eos", "pad", "sep", "terminator", "call")}
    meant.update(tokenizer.get("turn_ends", ()), tokenizer["frame"] or ())
    meant.update(token for marker in tokenizer["markers"] for token in marker["ids"])
    endings = [
        token
        for token in tokenizer["special"]
        if token not in meant and ENDING_NAME.search(tokenizer["texts"].get(str(token), ""))
    ]
    tokenizer["special"] = sorted({*tokenizer["special"]} - {*endings})
    tokenizer["endings"] = endings


# By the format that it starts from, and the kind of event.
_STEPS: dict[tuple[int, str], Callable[[Event], None]] = {(1, "tokenizer"): _set_endings_apart}


def migrate(version: int, kind: str, event: Event) -> None:
    for earlier in range(version, FORMAT_VERSION):
        if step := _STEPS.get((earlier, kind)):
            step(event)
