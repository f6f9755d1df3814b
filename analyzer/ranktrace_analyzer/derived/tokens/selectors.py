"""The fields of a loader's batches that say what to train on, and whether the loss was seen to obey them."""

from typing import NamedTuple

from ranktrace.format.events import Overlap, TokenFields
from ranktrace.format.tables import DECODER, PLAIN
from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.structures import structures_of
from ranktrace_analyzer.derived.tokens.consumers import consumer_of
from ranktrace_analyzer.reading.run import Run, derived


class Selector(NamedTuple):
    path: str
    is_guessed: bool  # nobody named it a loss mask
    overlaps: dict[tuple[int, int, int], Overlap]  # by rank, pass and batch

    @property
    def outside(self) -> int:
        return sum(each.outside for each in self.overlaps.values())


def _streams(run: Run, loader: Loader) -> list[TokenFields]:
    """The two sides of a pair have one shape, so a loss on one would seem to disobey the other's labels."""
    streams = (stream for use in structures_of(run, loader) for stream in use.structure.streams)
    return [stream for stream in streams if stream.side in (PLAIN, DECODER)]


@derived
def selectors(run: Run, loader: Loader) -> list[Selector]:
    found, consumer = {}, consumer_of(run, loader)
    for stream in _streams(run, loader):
        if mask := stream.loss_mask:
            found[mask] = Selector(mask, stream.inferred_mask, consumer.overlaps(mask))
        if labels := stream.shift_labels or stream.labels:
            found[labels] = Selector(labels, False, consumer.overlaps(labels, is_mask=False))
    return list(found.values())


def disobeyed(run: Run, loader: Loader) -> list[Selector]:
    return [selector for selector in selectors(run, loader) if selector.outside]


def scores_padding(run: Run, loader: Loader) -> bool:
    """Whether the loss was seen to score a position that the attention mask leaves out."""
    consumer = consumer_of(run, loader)
    return any(each.outside for stream in _streams(run, loader) for each in consumer.overlaps(stream.mask).values())
