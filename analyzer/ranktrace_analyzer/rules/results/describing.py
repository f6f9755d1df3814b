"""Words and evidence that the result rules share."""

import numpy as np

from ranktrace_analyzer.derived.loaders.epochs import used_loaders
from ranktrace_analyzer.derived.results.evaluated import Evaluated
from ranktrace_analyzer.derived.results.matching import Match
from ranktrace_analyzer.derived.results.origins import Origin, gives_ids, origins
from ranktrace_analyzer.derived.results.scope import Left, Traced, scope
from ranktrace_analyzer.findings.evidence import Evidence, Order
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Inapplicable, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks, name_samples
from ranktrace_analyzer.reading.run import Run

_WINDOW = 8  # rows shown on each side of the witness
_MOST_REASONS = 3
NAME_THEM = "pass the final rows to `ranktrace.results(name, values, ids=indices)`"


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


def name_keys(rows: Evaluated, keys: np.ndarray) -> str:
    return name_samples(np.sort(rows.samples_of(keys)))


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


def verified(traced: list[Traced], claim: str) -> Verified:
    """`the 11 saved predictions (eval.py:88) are in dataset order`."""
    origin, match = traced[-1]
    others = f", and {count_of(len(traced) - 1, 'earlier result')} likewise" if len(traced) > 1 else ""
    rows = sum(len(match.entries) for _, match in traced)
    statement = f"the {rows_of(origin, match)} ({origin.result.site}) {claim}{others}"
    return Verified(statement, match.rows.epoch.loader.name, rows, rows)


def remedy_for(origin: Origin, lead: str = "") -> str:
    if origin.result.how != "named":
        return lead + NAME_THEM
    has_ids = any(gives_ids(origin.result, column) for column in origin.result.columns)
    return "" if has_ids else "give `ranktrace.results` the rows' dataset indices as `ids`"


def _left_out(origin: Origin, why: Left) -> Skipped:
    what = f"the result at {origin.result.site}"
    match why:
        case "unfinished":
            return Skipped(f"{what} follows an evaluation that the trace does not show to its end on every rank")
        case "no values":
            return Skipped(NEEDS_VALUES)
        case "in pieces":
            return Skipped(f"{what} is saved in pieces", remedy=remedy_for(origin))
        case "excerpt":
            return Inapplicable(f"{what} holds only some of the samples, and was taken for an excerpt")
    return Skipped(
        f"the rows of {what} could not be tied to samples", remedy=remedy_for(origin, "if they are predictions, ")
    )


def results_left_out(run: Run) -> list[Skipped]:
    if not origins(run):
        if any(loader.phase == "evaluate" for loader in used_loaders(run)):
            return [Skipped("no final result was seen", remedy=f"if the job has one, {NAME_THEM}")]
        return [Inapplicable("nothing was evaluated")]
    skips = dict.fromkeys(_left_out(origin, why) for origin, why in scope(run).left)
    return sorted(skips, key=lambda each: isinstance(each, Inapplicable))[:_MOST_REASONS]
