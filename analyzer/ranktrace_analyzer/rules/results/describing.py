"""Words and evidence that the result rules share."""

import numpy as np

from ranktrace_analyzer.derived.results.evaluated import Evaluated
from ranktrace_analyzer.derived.results.matching import Match
from ranktrace_analyzer.derived.results.origins import Origin
from ranktrace_analyzer.derived.results.scope import Traced
from ranktrace_analyzer.findings.evidence import Evidence, Order
from ranktrace_analyzer.findings.wording import agree, count_of, list_numbers, name_ranks

_WINDOW = 8  # rows shown on each side of the witness
_LISTED = 4096


def verb(origin: Origin) -> str:
    return {"named": "final", "local": "returned"}.get(origin.result.how, origin.result.how)


def rows_of(origin: Origin, match: Match) -> str:
    """`20 saved predictions`."""
    is_output = match.channel is not None and match.channel.kind not in ("field", "index")
    noun, each = "prediction" if is_output else "row", len(match.column) // len(match.entries)
    if each > 1:
        return f"{count_of(len(match.entries), f'{verb(origin)} group')} of {each} {noun}s"
    return count_of(len(match.entries), f"{verb(origin)} {noun}")


def source_ranks(match: Match) -> list[int]:
    return np.flatnonzero(np.bincount(match.rows.rank[match.entries])).tolist()


def where(origin: Origin, match: Match) -> str:
    ranks = source_ranks(match)
    source = f"gathered from {name_ranks(ranks)}" if len(ranks) > 1 else f"on {name_ranks(origin.result.ranks)}"
    epoch = match.rows.epoch
    return f"{origin.result.site}, {source}" + (f", {epoch.label}" if len(epoch.loader.epochs) > 1 else "")


def name_samples(rows: Evaluated, keys: np.ndarray) -> str:
    """`samples 0, 4 and 8`, or `3 samples` where they have no indices."""
    samples = rows.samples_of(keys)
    if samples.min() < 0:
        return count_of(len(keys), "sample")
    listed = list_numbers(np.sort(samples)[:_LISTED].tolist())
    more = ", ..." if len(keys) > _LISTED and not listed.endswith("...") else ""
    return f"{agree(len(keys), 'sample', 'samples')} {listed}{more}"


def order_around(origin: Origin, match: Match, marked: list[int], caption: str) -> list[Evidence]:
    """The rows around the first marked one, against dataset order."""
    rows = match.rows
    if not rows.has_order or not match.decided:
        return []
    start, end = max(0, marked[0] - _WINDOW), marked[0] + _WINDOW
    expected = rows.sample[rows.original[start:end]].tolist()
    actual = rows.sample[match.entries[start:end]].tolist()
    return [Order(expected, actual, start, verb(origin), [at - start for at in marked if at < end], caption)]


def also_in(group: list[Traced]) -> list[str]:
    """A note on the results that repeat the first one's fault."""
    sites = list(dict.fromkeys(origin.result.site for origin, _ in group[1:]))
    return [f"the same holds for {count_of(len(group) - 1, 'more result')} ({', '.join(sites[:3])})"] if sites else []


def summary(traced: list[Traced], claim: str) -> str:
    """What was verified: `the 11 saved predictions (eval.py:88) are in dataset order`."""
    origin, match = traced[-1]
    others = f", and {count_of(len(traced) - 1, 'earlier result')} likewise" if len(traced) > 1 else ""
    return f"the {rows_of(origin, match)} ({origin.result.site}) {claim}{others}"
