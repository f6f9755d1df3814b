from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.conversations import matching_sources, with_source
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import shows
from ranktrace_analyzer.derived.tokens.strips import decoder
from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Outcome
from ranktrace_analyzer.findings.roles import ASSISTANT, ROLE_NAMES, SYSTEM, TOOL, UNKNOWN, USER, role_named, roles_from
from ranktrace_analyzer.findings.wording import agree, count_of, join_words
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows
from ranktrace_analyzer.rules.tokens.judging import judge_scans, once_for_all_loaders, skipped, verified, without_turns

_MOST_NAMES = 6
_ADVICE = "rename the roles to system, user, assistant and tool before the template is applied"


def _names(run: Run, rows: Rows) -> list[str]:
    turns, decode = Turns(rows), decoder(run, rows.vocabulary)
    named = {marker.ids: marker.name for marker in rows.vocabulary.markers}
    unknown = turns.role == UNKNOWN
    headers = dict.fromkeys(
        tuple(rows.landmarks.tokens[start:end].tolist())
        for start, end in zip(turns.header[unknown], turns.name_end[unknown])
    )
    return [f"`{named.get(ids) or ''.join(decode(list(ids[1:-1]))).strip()}`" for ids in headers][:_MOST_NAMES]


def _dropped_names(source: str, rendered: bytes) -> list[str]:
    """The names that are not the usual ones, if the tokens lack a turn that only they can account for."""
    if UNKNOWN in rendered or TOOL in rendered:
        return []
    named = zip(source.split(","), roles_from(source))
    odd = [name for name, role in named if role not in (SYSTEM, TOOL) and name not in ("user", "assistant", "...")]
    meant = {role_named(name) for name in odd} - {0} or {USER, ASSISTANT}
    return list(dict.fromkeys(odd)) if meant - set(rendered) else []


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    if not scan.counts.turns:
        yield without_turns(scan)
        return
    if written := FaultyRows(run, scan, scan.showing(shapes.UNKNOWN_ROLE)):
        names = _names(run, written.witness_rows)
        yield written.finding(
            f"{written.subject('is', 'are')} rendered with {agree(len(names), 'a role', 'roles')} that the chat "
            f"template does not know: {join_words(names)}",
            written.excerpt("written as it was given", shapes.UNKNOWN_ROLE),
            notes=["at inference the model is prompted with the template's own roles, not with these"],
            help=_ADVICE,
            kind="written",
        )
    is_whole = ~scan.at_limit & ~shows(shapes.PACKED) & (pl.col("roles") != 0)
    lacking = matching_sources(
        with_source(run, scan), is_whole, lambda source, roles: _dropped_names(source, scan.conversations[roles])
    )
    if dropped := FaultyRows(run, scan, lacking):
        source, roles = dropped.witness.select("source", "roles").row(0)
        rendered = scan.conversations[roles]
        names = [f"`{name}`" for name in _dropped_names(source, rendered)[:_MOST_NAMES]]
        yield dropped.finding(
            f"{dropped.subject('loses', 'lose')} turns whose role the template does not know: {join_words(names)}",
            Table({"sample": source.split(",")[:12], "tokens": [ROLE_NAMES[role] for role in rendered[:12]]}),
            help=_ADVICE,
            kind="dropped",
        )
    if written or dropped:
        return
    # Any other role is invisible in the tokens, unless its header has the form of the known ones.
    if scan.vocabulary.frame or any(marker.role == UNKNOWN for marker in scan.vocabulary.markers):
        statement = f"all {count_of(scan.counts.turns, 'turn')} have roles that the template knows"
        yield verified(scan, statement, scan.counts.rows - scan.counts.unread_rows)
    elif whole := with_source(run, scan).total(is_whole):
        yield verified(scan, f"no turn of {count_of(whole, 'fetched conversation')} was lost for its role", whole)
    else:
        yield skipped(scan, "has markers under which an unknown role leaves no trace", "keep `messages` in each sample")


@rule
def role_unknown(run: Run) -> Iterator[Outcome]:
    """A turn has a role that the chat template does not know.

    ## What it checks

    Many templates write whatever role they are given, and others drop the turn. The rule looks for headers with
    other names than the template's own, and for turns of a fetched conversation that are missing from its tokens.

    ## Usual causes

    - ShareGPT data, whose roles are `human` and `gpt`, goes to the template with only its keys renamed.
    - A role is misspelt or capitalised.

    ## How to fix it

    Rename the roles to `system`, `user`, `assistant` and `tool` before the template is applied.

    ## What it leaves alone

    Templates that rename a role, as to `model` or `ipython`, or that merge one into another; roles that the job maps
    before it renders them.
    """
    return once_for_all_loaders(judge_scans(run, _judge, reads_ids=True))
