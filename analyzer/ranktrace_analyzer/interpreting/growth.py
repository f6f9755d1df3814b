"""Finds rows with no index that grow by the same few tokens at each visit. Only their tokens show which they were."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace.format.events import Growth
from ranktrace.format.tables import DECODER
from ranktrace_analyzer.derived.loaders.epochs import training_loaders
from ranktrace_analyzer.reading.run import Run

LONGEST_ADDITION = 16  # tokens
SAMPLED_ROWS = 64
MOST_TOKENS = 2**24
FEWEST_SAMPLES = 3
_NAMED_ROWS = 16

Row = tuple[int, int, int, np.ndarray]  # its pass, batch, number and tokens


def _frames(run: Run, passes: list[int]) -> Iterator[pl.DataFrame]:
    """Of the first rank: an edit in place stays inside one process."""
    columns = ["pass_id", "batch", "row", "side", "padding", "constant_tail", "tokens"]
    tokens = 0
    for chunk in run.processes[run.ranks[0]].chunks("sequences", columns):
        frame = pl.DataFrame(chunk).filter(pl.col("pass_id").is_in(passes), pl.col("side") != DECODER)
        yield (frame := frame.drop_nulls("tokens"))
        if (tokens := tokens + int(frame["tokens"].list.len().sum())) > MOST_TOKENS:
            return


def _rows(frame: pl.DataFrame, filler: int | None) -> Iterator[Row]:
    places = frame.select("pass_id", "batch", "row", "padding", "constant_tail").iter_rows()
    for (pass_id, batch, row, padding, tail), series in zip(places, frame["tokens"]):
        tokens = series.to_numpy()
        is_padded = padding is None and len(tokens) and tokens[-1] == filler
        yield pass_id, batch, row, tokens[: len(tokens) - tail] if is_padded else tokens


def _doubled(tokens: np.ndarray) -> set[bytes]:
    """The short runs of tokens that come twice on end, within two tokens of either end of a row."""
    found = set()
    for size in range(1, min(LONGEST_ADDITION, len(tokens) // 2) + 1):
        last = len(tokens) - 2 * size
        for at in {0, 1, last - 1, last}.intersection(range(last + 1)):
            if (run := tokens[at : at + size].tobytes()) == tokens[at + size : at + 2 * size].tobytes():
                found.add(run)
    return found


def _grown(rows: list[Row], addition: bytes) -> list[Row]:
    """Those that came before with the addition once less, and never came so again."""
    texts = [tokens.tobytes() for *_, tokens in rows]
    last = {text: at for at, text in enumerate(texts)}
    shorter = [text.replace(addition * 2, addition, 1) for text in texts]
    return [row for at, row in enumerate(rows) if shorter[at] != texts[at] and last.get(shorter[at], at) < at]


def _growth(run: Run, passes: list[int]) -> Growth | None:
    frames = [frame for frame in _frames(run, passes) if len(frame)]
    if not frames:
        return None
    every = pl.concat(frames)
    latest = every.tail(SAMPLED_ROWS)
    ends = latest.filter(pl.col("padding").is_null(), pl.col("constant_tail") > 1)["tokens"].list.last()
    filler = ends.mode().min() if len(ends) else None
    counts = Counter(run for *_, tokens in _rows(latest, filler) for run in _doubled(tokens))  # type: ignore[arg-type]
    usual = [addition for addition, count in counts.items() if 2 * count > len(latest)]
    if not usual:
        return None
    addition, rows = min(usual, key=len), list(_rows(every, filler))  # type: ignore[arg-type]
    grown = _grown(rows, addition)
    samples = {tokens.tobytes().replace(addition, b"") for *_, tokens in grown}
    if len(samples) < FEWEST_SAMPLES or 2 * len(samples) < len(
        {row[3].tobytes().replace(addition, b"") for row in rows}
    ):
        return None
    named = [(batch, row) for pass_id, batch, row, _ in grown if pass_id == grown[0][0]][:_NAMED_ROWS]
    return Growth(grown[0][0], len(addition) // grown[0][3].itemsize, named, len(samples))


def growth_in(run: Run) -> list[Growth]:
    found = []
    for loader in training_loaders(run):
        passes = [epoch.passes[run.ranks[0]].id for epoch in loader.epochs if run.ranks[0] in epoch.passes]
        if loader.first.info.stream and (growth := _growth(run, passes)):
            growth.time = loader.first.info.time
            found.append(growth)
    return found
