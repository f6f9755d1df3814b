import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.conversations import matching, matching_sources, roles_table, with_source
from ranktrace_analyzer.derived.tokens.revisits import in_order, pair_up, visits
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import shows
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome
from ranktrace_analyzer.findings.roles import ROLE_NAMES, SYSTEM, TOOL, UNKNOWN, USER, role_named, roles_from
from ranktrace_analyzer.findings.wording import count_of, join_words
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows
from ranktrace_analyzer.rules.tokens.judging import judge_scans, skipped, verified, without_turns

_ADVICE = "copy a record before editing its turns, and do not share one conversation object between samples"
_HAS_ROLES = (pl.col("roles") != 0) & ~shows(shapes.STARTS_INSIDE_TURN)
_ANY = 0  # a turn whose role cannot be compared
_CALLS = ("tool_call", "function_call")  # templates render these as replies, or inside them


class _Change(NamedTuple):
    """Two conversations lined up, and the first turn whose role differs."""

    before: bytes
    after: bytes
    at: int


def _differences(before: bytes, after: bytes) -> list[int]:
    return [at for at, pair in enumerate(zip(before, after)) if _ANY not in pair and pair[0] != pair[1]]


def _is_within(shorter: bytes, longer: bytes) -> bool:
    rest = iter(longer)
    return all(any(role == other or _ANY in (role, other) for other in rest) for role in shorter)


def _lined_up(before: bytes, after: bytes) -> tuple[bytes, bytes]:
    """A template or a job may put in a system turn of its own."""
    bare = [roles[1:] if roles[0] == SYSTEM else roles for roles in (before, after)]
    for one, other in ((before, after), (bare[0], after), (before, bare[1])):
        if len(one) == len(other) and len(_differences(one, other)) <= 1:
            return one, other
    return bare[0], bare[1]


def find_change(before: bytes, after: bytes) -> _Change | None:
    """None if the two agree, or if cutting, adding or merging turns explains how they differ."""
    if not _differences(before, after):
        return None
    before, after = _lined_up(before, after)
    differences = _differences(before, after)
    if not differences or _is_within(*sorted((before, after), key=len)):
        return None
    return _Change(before, after, differences[0])


def _as_rendered(scan: Scan, source: str) -> bytes:
    """A fetched conversation's roles. One for which the template has no header may come out as any."""
    headers = {marker.role for marker in scan.vocabulary.markers}
    roles = (_ANY if name in _CALLS else role_named(name) for name in source.split(","))
    return bytes(role if role in headers else _ANY for role in roles)


def _in_rendering(scan: Scan, source: str, roles: int) -> _Change | None:
    rendered = scan.conversations[roles].replace(bytes([UNKNOWN]), bytes([_ANY]))  # `role-unknown` reports those
    return find_change(_as_rendered(scan, source), rendered)


def _table(labels: tuple[str, str], change: _Change | None) -> Table:
    assert change is not None
    before, after, at = change
    rows = {label: [ROLE_NAMES[role] or "?" for role in roles] for label, roles in zip(labels, (before, after))}
    return roles_table(rows, at, f"{ROLE_NAMES[before[at]]} became {ROLE_NAMES[after[at]]}")


@dataclass
class _Visits:
    """Pairs of visits to one sample."""

    pairs: int = 0
    same_roles: int = 0
    same_tokens: int = 0
    changed: list[pl.DataFrame] = field(default_factory=list)

    @property
    def is_trusted(self) -> bool:
        """Where equal roles mostly come with other tokens, one index names different records."""
        return 2 * self.same_tokens >= self.same_roles

    def merge(self, other: _Visits) -> None:
        self.pairs += other.pairs
        self.same_roles += other.same_roles
        self.same_tokens += other.same_tokens
        self.changed += other.changed


def _compared(pairs: pl.DataFrame, conversations: dict[int, bytes]) -> _Visits:
    def differ(before: int, after: int) -> bool:
        return find_change(conversations[before], conversations[after]) is not None

    is_alike = pl.col("roles") == pl.col("roles_before")
    same_roles, same_tokens = pairs.select(is_alike.sum(), (pl.col("digest") == pl.col("digest_before")).sum()).row(0)
    changed = matching(pairs.filter(~is_alike), differ, "roles_before", "roles")
    return _Visits(len(pairs), same_roles, same_tokens, [changed] if len(changed) else [])


def _compare_visits(rows: pl.DataFrame, conversations: dict[int, bytes]) -> tuple[_Visits, _Visits]:
    """By one rank, and by several."""
    rows = rows.filter(_HAS_ROLES)
    across = pair_up(rows, "side").filter(pl.col("rank") != pl.col("rank_before"))
    return _compared(pair_up(rows, "rank", "side"), conversations), _compared(across, conversations)


def _visit_finding(faulty: FaultyRows, conversations: dict[int, bytes], on_one_rank: bool) -> Finding:
    witness = faulty.witness.row(0, named=True)
    before, after = (f"rank {witness[f'rank{end}']}, epoch {witness[f'epoch{end}']}" for end in ("_before", ""))
    change = find_change(conversations[witness["roles_before"]], conversations[witness["roles"]])
    table = _table((before, f"{after}, later" if before == after else after), change)
    table.caption += f" in sample {witness['sample']}"
    if on_one_rank:
        message = f"the roles of {faulty.subject()} have changed when the same rank reads them again"
        note = "the change is inside one process, between two reads; it does not come from another rank"
    else:
        message = f"{faulty.subject('has', 'have')} different roles on different ranks"
        note = "the other samples that these ranks share are equal, so the indices name the same records"
    return faulty.finding(message, table, notes=[note], help=_ADVICE)


def _between_visits(run: Run, scan: Scan, rows: Pieces, conversations: dict[int, bytes]) -> Outcome | None:
    if (revisited := visits(run, scan.loader, rows)) is None:
        return None
    on_one_rank, across_ranks = _Visits(), _Visits()
    for within, across in revisited.map(lambda own: _compare_visits(own, conversations)):
        on_one_rank.merge(within)
        across_ranks.merge(across)
    for own in (on_one_rank, across_ranks):  # a change inside one rank also shows between ranks
        if own.changed and own.is_trusted:
            return _visit_finding(FaultyRows(run, scan, in_order(own.changed)), conversations, own is on_one_rank)
    if on_one_rank.changed or across_ranks.changed:
        return skipped(scan, "gives other roles and other tokens under one index, which may be another record")
    if not on_one_rank.pairs and not across_ranks.pairs:
        return None
    counts = {"by the same rank": on_one_rank.pairs, "by another rank": across_ranks.pairs}
    compared = join_words([f"{count_of(count, 'visit')} {whose}" for whose, count in counts.items() if count])
    return verified(scan, f"no role differs from the sample's last visit in {compared}", max(counts.values()))


def _in_templates(run: Run, scan: Scan, count: int) -> Outcome:
    changed = matching_sources(with_source(run, scan), _HAS_ROLES, functools.partial(_in_rendering, scan))
    if not (faulty := FaultyRows(run, scan, changed)):
        return verified(scan, f"{count_of(count, 'fetched conversation')} kept their roles as tokens", count)
    kinds = changed.select("source", "roles").unique().iter_rows()
    changes = {(own.before[own.at], own.after[own.at]) for kind in kinds if (own := _in_rendering(scan, *kind))}
    # A job may make every tool's result, or every system prompt, a user's turn on purpose.
    is_mapped = all(after == USER and not scan.counts.role_tokens[before] for before, after in changes)
    if is_mapped and changes == {(TOOL, USER)}:
        return skipped(scan, "renders every tool's result as a user's turn, as many jobs mean to")
    return faulty.finding(
        f"in {faulty.subject()}, the tokens have other roles than the fetched conversation",
        _table(("fetched", "tokens"), _in_rendering(scan, *faulty.witness.select("source", "roles").row(0))),
        severity="warning" if is_mapped else "error",
        notes=["the change is between the record and the template, in one process"],
        help="map each role by its name, and raise on a name that the mapping lacks",
        follows=("role-unknown",),
    )


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    sources, rows, conversations = with_source(run, scan), scan.kept, scan.conversations
    if not scan.counts.turns and not len(sources):
        yield without_turns(scan)
        return
    rendered = sources.total(_HAS_ROLES) if scan.counts.turns else 0
    if not scan.counts.turns:  # only the fetched conversations show roles
        kinds = sources.collect(pl.DataFrame.unique, "source")["source"].unique()
        numbers = {names: number for number, names in enumerate(kinds, 1)}
        conversations = {number: bytes(roles_from(names)) for names, number in numbers.items()}
        numbered = pl.col("source").replace_strict(numbers, return_dtype=pl.Int64)
        rows = sources.changed(lambda own: own.with_columns(roles=numbered))
    between = _between_visits(run, scan, rows, conversations)
    if between is not None:
        yield between
    if rendered and not isinstance(between, Finding):
        yield _in_templates(run, scan, rendered)
    elif between is None:
        remedy = "keep `messages` in each sample"
        if len(scan.loader.epochs) == 1:
            remedy = f"record two epochs, or {remedy}"
        yield skipped(scan, "shows no whole conversation twice, so nothing shows a role changing", remedy)


@rule
def role_overwritten(run: Run) -> Iterator[Outcome]:
    """One sample has different roles on two ranks, in two epochs, or in its record and its tokens.

    ## What it checks

    Every role of each sample against its last visit, and against the conversation that the dataset returned beside
    the tokens. A change from any role to any other counts, at any turn. The finding says where the change happened.

    ## Usual causes

    - `__getitem__` renames speakers in the stored record, so that a second read renames them again.
    - One conversation object is shared between samples.
    - A mapping turns every role that it does not know into the assistant.

    ## How to fix it

    Copy the record before editing it, and map roles by name. Ranks are separate processes and cannot write to each
    other's lists: a failure on one rank usually means that only it was given the bad record.

    ## What it leaves alone

    An inserted system turn; truncation; templates that merge roles or have no header for one; tool results that are
    all rendered as user turns; ranks that have their own datasets, or hold one in different orders.
    """
    return judge_scans(run, _judge, reads_ids=True)
