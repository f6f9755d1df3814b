"""Turns the rows at fault into a finding: their samples, and one short witness with the offending tokens marked."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import epoch_of_pass
from ranktrace_analyzer.derived.samples.deliveries import PART_SHIFT, ROOT_INDEX, place_of
from ranktrace_analyzer.derived.tokens.row_samples import census, with_samples
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.scan import find_signs, scans
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan, shows
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.derived.tokens.strips import excerpt, fetch_rows
from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.findings.evidence import Evidence
from ranktrace_analyzer.findings.outcomes import MOST_SAMPLES, Finding, Outcome, Skipped
from ranktrace_analyzer.findings.wording import agree, count_of
from ranktrace_analyzer.reading.run import Run

NO_ROLES = (
    "has no turns that a chat template marks; if prompts are joined by hand, name the markers, as in "
    "`ranktrace record --role user=USER: --role assistant=ASSISTANT:`"
)
NO_TOKENIZER = "was not seen to use a transformers tokenizer that fits its ids, so its special tokens are unknown"

Check = Callable[[Run], Iterator[Outcome]]

_PIECE = 1_000_000
_CANDIDATES = 256  # the witness is the shortest of the first few, which are quick to read again


def how_many(run: Run, scan: Scan) -> str:
    """`23 samples`, `50 packs`, or `400 rows` where samples have no indices."""
    samples = None if scan.sums["unplaced"] else census(run, scan.loader).samples
    return count_of(samples, scan.noun) if samples else count_of(len(scan.rows), "row")


def of_loader(run: Run, scan: Scan) -> str:
    """What to put after a statement, where there are several loaders."""
    return f" ({scan.loader.name} loader)" if len(scans(run)) > 1 else ""


def skipped(scan: Scan, reason: str) -> Skipped:
    return Skipped(f"the {scan.loader.name} loader {reason}")


def no_tokens(run: Run) -> Iterator[Skipped]:
    if not scans(run):
        yield Skipped("no batch that was trained on or evaluated holds token ids")


def unread(run: Run) -> Iterator[Skipped]:
    """What a rule that reads tokens must leave out."""
    yield from no_tokens(run)
    for scan in scans(run):
        if count := scan.sums["unread"]:
            yield skipped(scan, f"has {count_of(count, 'row')} past the token cap; record with a larger --token-cap")


def readable(run: Run) -> list[Scan]:
    return [scan for scan in scans(run) if scan.sums["unread"] < len(scan.rows)]


def once_for_all_loaders(check: Check) -> Check:
    """For a fault of the code that loaders share: where it shows again, the first finding gets a note."""

    @functools.wraps(check)
    def folded(run: Run) -> Iterator[Outcome]:
        firsts: dict[str, Finding] = {}
        for outcome in list(check(run)):
            if isinstance(outcome, Finding) and (first := firsts.setdefault(outcome.help, outcome)) is not outcome:
                same = outcome.message == first.message
                first.notes.append(f"so too in the {outcome.dataset} loader" + f": {outcome.message}" * (not same))
            else:
                yield outcome

    return folded


class Offenders:
    """Some rows of a scan."""

    def __init__(self, run: Run, scan: Scan, rows: pl.DataFrame) -> None:
        self.run, self.scan, self.rows = run, scan, rows

    def __bool__(self) -> bool:
        return len(self.rows) > 0

    def all_show(self, *signs: Sign) -> bool:
        return bool(self.rows.select(shows(*signs).all()).item())

    @functools.cached_property
    def _identities(self) -> np.ndarray:
        """Of the samples in these rows, each once and in order."""
        found = [np.zeros(0, np.int64)]
        for piece in self.rows.select(*KEY[:3], "slot").iter_slices(_PIECE):
            named = with_samples(self.run, self.scan.loader, piece, "part", "sample").filter(pl.col("sample") >= 0)
            found.append(named.select(ROOT_INDEX).to_series().to_numpy())
        identities = np.concatenate(found)
        del found
        identities.sort()
        return identities[np.append(True, identities[1:] != identities[:-1])[: len(identities)]]

    @property
    def count(self) -> int:
        """In the unit of `how_many`."""
        if self.scan.sums["unplaced"] or not census(self.run, self.scan.loader).samples:
            return len(self.rows)
        return len(self._identities)

    def _samples(self) -> list[int]:
        """The first root indices of each dataset."""
        parts, samples = np.divmod(self._identities, 2**PART_SHIFT)
        return samples[np.arange(len(parts)) - parts.searchsorted(parts) < MOST_SAMPLES].tolist()

    def subject(self, singular: str = "", plural: str = "") -> str:
        """`2 of 23 samples have`, with the verb that agrees."""
        whole = how_many(self.run, self.scan)
        if self.count > 1 and whole.startswith(f"{self.count:,} "):
            return f"all {whole} {plural}".strip()
        return f"{self.count:,} of {whole} {agree(self.count, singular, plural)}".strip()

    @functools.cached_property
    def witness(self) -> pl.DataFrame:
        first = self.rows.head(_CANDIDATES).sort("length", maintain_order=True).head(1)
        return with_samples(self.run, self.scan.loader, first, "sample")

    @functools.cached_property
    def witness_rows(self) -> Rows:
        return next(fetch_rows(self.run, **self.witness.select(KEY).row(0, named=True)))

    def marked(self, *signs: Sign) -> tuple[int, int] | None:
        """The first range of the witness that shows one of these signs."""
        found = {
            sign: (starts, ends)
            for sign, starts, ends in find_signs(self.witness_rows, Turns(self.witness_rows))
            if len(starts)
        }
        return next(((int(found[sign][0][0]), int(found[sign][1][0])) for sign in signs if sign in found), None)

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
            ranks=self.rows["rank"].unique().to_list(),
            dataset=self.scan.loader.name,
            samples=self._samples(),
            count=self.count,
            where=place_of(self.run, epoch_of_pass(self.run)[rank, pass_id], rank, batch),
            evidence=list(evidence),
            **fields,
        )
