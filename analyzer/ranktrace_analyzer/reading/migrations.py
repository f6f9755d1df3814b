"""Brings what an earlier release wrote up to today's format, as it is read. The files are never changed.

A column that an old file lacks is read as nulls, and a narrower integer is widened, so only events need steps here.
"""

from collections.abc import Callable
from typing import Any

from ranktrace.format.events import Event, PassBegan, Tokenizer
from ranktrace.format.tables import ENDING_NAME, FORMAT_VERSION
from ranktrace_analyzer.errors import RanktraceError

_FIRST_LIBRARIES = {
    "torch",
    "torchdata",
    "accelerate",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "transformers",
}


def check_format(version: Any, where: str) -> int:
    if type(version) is not int or version < 1:
        raise RanktraceError(f"{where} is damaged: it names no trace format")
    if version > FORMAT_VERSION:
        raise RanktraceError(
            f"{where} has trace format {version}, and this ranktrace reads up to format {FORMAT_VERSION}: "
            "upgrade ranktrace"
        )
    return version


def _set_endings_apart(tokenizer: Tokenizer) -> None:
    """Format 1 called an added token special for its name alone, though it might be a word of the data."""
    meant = {tokenizer.bos, tokenizer.eos, tokenizer.pad, tokenizer.sep, tokenizer.terminator, tokenizer.call}
    meant.update(tokenizer.turn_ends, tokenizer.frame or ())
    meant.update(token for marker in tokenizer.markers for token in marker.ids)
    unmeant = (token for token in tokenizer.special if token not in meant)
    tokenizer.endings = [token for token in unmeant if ENDING_NAME.search(tokenizer.texts.get(str(token), ""))]
    tokenizer.special = sorted({*tokenizer.special} - {*tokenizer.endings})


def _describe_samplers(began: PassBegan) -> None:
    """Before 0.3.0 no adapter said which samplers were its library's."""
    for layer in (layer for layer in began.chain if layer.known is None):
        layer.known = layer.package in _FIRST_LIBRARIES
        layer.pads_stream = "IterableDatasetShard" in (layer.kind, *layer.bases)


# By the format that it starts from, and the kind of event.
_STEPS: dict[tuple[int, type], Callable[[Any], None]] = {
    (1, Tokenizer): _set_endings_apart,
}


def migrate(version: int, event: Event) -> None:
    if isinstance(event, PassBegan):
        _describe_samplers(event)
    for earlier in range(version, FORMAT_VERSION):
        if step := _STEPS.get((earlier, type(event))):
            step(event)
