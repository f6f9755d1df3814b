from collections import Counter
from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.tokens.conversations import matching, roles_table, with_source
from ranktrace_analyzer.derived.tokens.revisits import pair_up, visits
from ranktrace_analyzer.derived.tokens.roles import (
    ASSISTANT,
    ROLE_NAMES,
    SIGNED_TURNS,
    SYSTEM,
    USER,
    roles_from,
    sign,
    unsign,
)
from ranktrace_analyzer.derived.tokens.scanned import Scan, shows
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import NO_ROLES, Offenders, of_loader, readable, skipped, unread

_ADVICE = "copy a record before editing its turns, and do not share one conversation object between samples"
_MOST_SEARCHED = 1_000_000  # rows; one shared conversation is enough
_SPOKEN = (USER, ASSISTANT)


def _change(before: list[int], after: list[int]) -> tuple[list[int], list[int], int] | None:
    """The two lined up, and the first turn whose role differs. None if cutting or adding turns explains it."""
    one, other = ([role for role in roles if role in _SPOKEN] for roles in (before, after))
    if one[: len(other)] == other[: len(one)]:
        return None
    # A template may put in a system turn of its own.
    if len(after) == len(before) + 1 and after[0] == SYSTEM:
        after = after[1:]
    elif len(before) == len(after) + 1 and before[0] == SYSTEM:
        before = before[1:]
    for at, pair in enumerate(zip(before, after) if len(before) == len(after) else ()):
        # Some templates render system and tool turns as the user's.
        if set(pair) in ({USER, ASSISTANT}, {SYSTEM, ASSISTANT}):
            return before, after, at
    return None


def _between_visits(before: int, after: int) -> tuple[list[int], list[int], int] | None:
    return _change(unsign(before), unsign(after))


def _in_rendering(source: str, rendered: int) -> tuple[list[int], list[int], int] | None:
    roles = roles_from(source)
    return _change(roles, unsign(rendered)) if len(roles) < SIGNED_TURNS else None


def _table(labels: tuple[str, str], change: tuple[list[int], list[int], int] | None) -> Table:
    before, after, at = change or ([], [], 0)
    rows = {label: [ROLE_NAMES[role] for role in roles] for label, roles in zip(labels, (before, after))}
    return roles_table(rows, at, f"{ROLE_NAMES[before[at]]} became {ROLE_NAMES[after[at]]}")


def _changed(run: Run, scan: Scan, rows: pl.DataFrame, whole: pl.Expr) -> tuple[Counter[str], dict[str, pl.DataFrame]]:
    """Pairs of visits on one `rank`, and on `any`: how many were compared, and those whose roles differ."""
    counts: Counter[str] = Counter()
    found: dict[str, list[pl.DataFrame]] = {"rank": [], "any": []}
    for piece in visits(run, scan, rows, whole):
        for scope, within in (("rank", ("rank", "side")), ("any", ("side",))):
            pairs = pair_up(piece, *within)
            pairs = pairs.filter(pl.col("rank") != pl.col("rank_before")) if scope == "any" else pairs
            alike = pl.col("roles") == pl.col("roles_before")
            counts[scope] += len(pairs)
            counts[f"{scope} alike"] += pairs.select(alike.sum()).item()
            counts[f"{scope} equal"] += pairs.select((pl.col("digest") == pl.col("digest_before")).sum()).item()
            found[scope].append(matching(pairs.filter(~alike), _between_visits, "roles_before", "roles"))
    # Where equal roles mostly come with other tokens, one index names different records.
    trusted = [scope for scope in found if 2 * counts[f"{scope} equal"] >= counts[f"{scope} alike"]]
    counts["compared"] = sum(counts[scope] for scope in trusted)
    counts["doubted"] = sum(counts[scope] for scope in found if scope not in trusted)
    return counts, {scope: pl.concat(found[scope]) for scope in trusted if any(map(len, found[scope]))}


def _visit_finding(run: Run, scan: Scan, scope: str, rows: pl.DataFrame) -> Finding:
    offenders = Offenders(run, scan, rows)
    witness = offenders.witness.row(0, named=True)
    labels = tuple(f"rank {witness[f'rank{end}']}, epoch {witness[f'epoch{end}']}" for end in ("_before", ""))
    table = _table(
        (labels[0], labels[1] + ", later" * (labels[0] == labels[1])),
        _between_visits(witness["roles_before"], witness["roles"]),
    )
    table.caption += f" in sample {witness['sample']}"
    if scope == "rank":
        message = f"the roles of {offenders.subject()} have changed when the same rank reads them again"
        note = "the change is inside one process, between two reads; it does not come from another rank"
    else:
        message = f"{offenders.subject('has', 'have')} different roles on different ranks"
        note = "the other samples that these ranks share are equal, so the indices name the same records"
    return offenders.finding(message, table, notes=[note], help=_ADVICE)


def _shared_contents(rows: pl.DataFrame) -> int:
    """Conversations that several ranks were given, under whatever index."""
    pairs = rows.head(_MOST_SEARCHED).select("digest", "rank").unique()
    return len(pairs) - pairs["digest"].n_unique()


def _check(run: Run, scan: Scan) -> Iterator[Outcome]:
    sources = with_source(run, scan)
    if scan.sums["turns"]:
        whole = (pl.col("roles") != 0) & ~scan.truncated & ~shows(Sign.STARTS_INSIDE_TURN)
        rows, sources = scan.rows, sources.filter(whole)
    else:
        signatures = {names: sign(roles_from(names)) for names in sources["source"].unique()}
        rows = (
            sources.with_columns(roles=pl.col("source").replace_strict(signatures, return_dtype=pl.Int64))
            if signatures
            else sources
        )
        whole, sources = pl.col("roles") != 0, sources.clear()
    if not rows.select(whole.any()).item():
        yield skipped(scan, "delivers no sample that is one whole conversation" if scan.sums["turns"] else NO_ROLES)
        return
    counts, changed = _changed(run, scan, rows, whole)
    if changed:  # a change inside one rank also shows between ranks
        yield _visit_finding(run, scan, *next(iter(changed.items())))
    elif offenders := Offenders(run, scan, matching(sources, _in_rendering, "source", "roles")):
        yield offenders.finding(
            f"in {offenders.subject()}, the tokens have other roles than the fetched conversation",
            _table(("fetched", "tokens"), _in_rendering(*offenders.witness.select("source", "roles").row(0))),
            notes=["the change is between the record and the template, in one process"],
            help="map each role by its name, and raise on a name that the mapping lacks",
        )
    else:
        yield from _refutation(run, scan, rows, counts, len(sources))


def _refutation(run: Run, scan: Scan, rows: pl.DataFrame, counts: Counter[str], sources: int) -> Iterator[Outcome]:
    facts = [f"{count_of(sources, 'fetched conversation')} kept their roles as tokens"] * (sources > 0)
    if counts["compared"]:
        facts.append(f"no role changed in {count_of(counts['compared'], 'repeated visit')} to a sample")
    across = counts["any"] > 0 and not counts["doubted"]
    if across or len(run.ranks) > 1 and run.events("failure") and _shared_contents(rows):
        facts.append("ranks agree on every sample that they share, so nothing shows one rank changing another's data")
    if facts:
        yield Verified("; ".join(facts) + of_loader(run, scan))
    if counts["doubted"]:
        yield skipped(scan, "gives other tokens under one index, as when ranks hold a dataset in different orders")
    elif not facts:
        yield skipped(
            scan, "delivered no sample twice, so nothing shows one rank or one epoch changing a sample's roles"
        )


@rule
def role_overwritten(run: Run) -> Iterator[Outcome]:
    """One sample has different roles on two ranks, in two epochs, or in its record and its tokens.

    ## What it checks

    The first 21 roles of each sample against its last visit, and against the conversation that the dataset returned
    beside the tokens. The finding says where the change happened.

    ## Usual causes

    - `__getitem__` renames speakers in the stored record, so that a second read renames them again.
    - One conversation object is shared between samples.
    - A mapping turns every role that it does not know into the assistant.

    ## How to fix it

    Copy the record before editing it, and map roles by name. Ranks are separate processes and cannot write to each
    other's lists: a failure on one rank usually means that only it was given the bad record.

    ## What it leaves alone

    An inserted system turn; truncation; templates that merge or rename roles; ranks that have their own datasets, or
    hold one in different orders.
    """
    yield from unread(run)
    for scan in readable(run):
        yield from _check(run, scan)
