"""Turns the rows at fault into a finding: their samples, and one short witness with the offending tokens marked."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import epoch_of_pass
from ranktrace_analyzer.derived.samples.deliveries import PART_SHIFT, ROOT_INDEX, place_of
from ranktrace_analyzer.derived.samples.repeats import distinct_and_repeated
from ranktrace_analyzer.derived.tokens.row_samples import census, sample_finder, with_samples
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Sign, find_signs, shows
from ranktrace_analyzer.derived.tokens.strips import excerpt, fetch_rows
from ranktrace_analyzer.findings.evidence import Evidence
from ranktrace_analyzer.findings.outcomes import MOST_SAMPLES, Finding
from ranktrace_analyzer.findings.wording import agree, count_of
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.run import Run

_CANDIDATES = 256  # the witness is the shortest of the first few, which are quick to read again


def total_of(run: Run, scan: Scan) -> tuple[int, str]:
    samples = None if scan.counts.unplaced_rows else census(run, scan.loader).samples
    return (samples, scan.noun) if samples else (scan.counts.rows, "row")


def how_many(run: Run, scan: Scan) -> str:
    """`23 samples`, `50 packs`, or `400 rows` where samples have no indices."""
    return count_of(*total_of(run, scan))


def _count_and_firsts(identities: np.ndarray) -> tuple[int, np.ndarray]:
    distinct, _ = distinct_and_repeated(identities)
    parts = distinct >> PART_SHIFT
    return len(distinct), distinct[np.arange(len(parts)) - parts.searchsorted(parts) < MOST_SAMPLES]


class FaultyRows:
    """Some rows of a scan."""

    def __init__(self, run: Run, scan: Scan, rows: Pieces | pl.DataFrame) -> None:
        self.run, self.scan = run, scan
        self.rows = rows if isinstance(rows, Pieces) else Pieces.holding(run.workers, rows)

    def __bool__(self) -> bool:
        return len(self.rows) > 0

    def all_meet(self, condition: pl.Expr) -> bool:
        return not len(self.rows.where(~condition))

    def all_show(self, *signs: Sign) -> bool:
        return self.rows.total(shows(*signs)) == len(self.rows)

    @functools.cached_property
    def _identities(self) -> tuple[int, np.ndarray]:
        """How many samples these rows are of, and the first of each dataset."""
        finder = sample_finder(self.run, self.scan.loader)

        def identify(rows: pl.DataFrame) -> pl.DataFrame:
            return finder.add_to(rows, "part", "sample").filter(pl.col("sample") >= 0).select(key=ROOT_INDEX)

        identities = self.rows.partitioned(pl.col("key"), *KEY[:3], "slot", change=identify)
        counts, firsts = zip(*identities.map(lambda own: _count_and_firsts(own["key"].to_numpy())))
        return sum(counts), _count_and_firsts(np.concatenate(firsts))[1]

    @property
    def count(self) -> int:
        """In the unit of `how_many`."""
        if self.scan.counts.unplaced_rows or not census(self.run, self.scan.loader).samples:
            return len(self.rows)
        return self._identities[0]

    def subject(self, singular: str = "", plural: str = "") -> str:
        """`2 of 23 samples have`, with the verb that agrees."""
        whole = how_many(self.run, self.scan)
        if self.count > 1 and self.count == total_of(self.run, self.scan)[0]:
            return f"all {whole} {plural}".strip()
        return f"{self.count:,} of {whole} {agree(self.count, singular, plural)}".strip()

    @functools.cached_property
    def witness(self) -> pl.DataFrame:
        first = self.rows.head(_CANDIDATES).read().sort("length", maintain_order=True).head(1)
        return with_samples(self.run, self.scan.loader, first, "sample")

    @functools.cached_property
    def witness_rows(self) -> Rows:
        return next(fetch_rows(self.run, **self.witness.select(KEY).row(0, named=True)))

    def marked(self, *signs: Sign) -> tuple[int, int] | None:
        """The first range of the witness that shows one of these signs."""
        found = {marks.sign: marks for marks in find_signs(Block(self.witness_rows, self.scan.consumer))}
        return next(((int(found[sign].starts[0]), int(found[sign].ends[0])) for sign in signs if sign in found), None)

    def excerpt(self, caption: str, *signs: Sign, place: Callable[[Rows], tuple[int, int]] | None = None) -> Evidence:
        """The witness around a sign or a place, or else around its end."""
        rows, sample = self.witness_rows, self.witness["sample"][0]
        end = int(rows.end[0])
        start, end = (place(rows) if place else self.marked(*signs)) or (max(end - 1, 0), end)
        name = f"row {self.witness['row'][0]}" if sample is None or sample < 0 else f"{self.scan.noun} {sample}"
        strip = excerpt(self.run, rows, f"{name}, {count_of(self.witness['length'][0], 'token')}", start, end)
        strip.caption = caption
        return strip

    def finding(self, message: str, *evidence: Evidence, **fields: Any) -> Finding:
        rank, pass_id, batch = self.witness.select(KEY[:3]).row(0)
        return Finding(
            message,
            ranks=self.rows.collect(pl.DataFrame.unique, "rank")["rank"].to_list(),
            dataset=self.scan.loader.name,
            samples=(self._identities[1] % 2**PART_SHIFT).tolist(),
            count=self.count,
            where=place_of(self.run, epoch_of_pass(self.run)[rank, pass_id], rank, batch),
            evidence=list(evidence),
            **fields,
        )
