from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.tokens.conversations import matching, with_source
from ranktrace_analyzer.derived.tokens.roles import (
    ASSISTANT,
    ROLE_NAMES,
    SYSTEM,
    TOOL,
    UNKNOWN,
    USER,
    role_named,
    roles_from,
    unsign,
)
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.scanned import Scan, shows
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.derived.tokens.strips import decoder
from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import agree, count_of, join_words
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import (
    NO_ROLES,
    Offenders,
    of_loader,
    once_for_all_loaders,
    readable,
    skipped,
    unread,
)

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


def _dropped_names(source: str, signature: int) -> list[str]:
    """The names that are not the usual ones, if the tokens lack a turn that only they can account for."""
    spoken, rendered = source.split(","), unsign(signature)
    usual = ("user", "assistant", "...")
    odd = [name for name, role in zip(spoken, roles_from(source)) if role not in (SYSTEM, TOOL) and name not in usual]
    meant = {role_named(name) for name in odd} - {0} or {USER, ASSISTANT}
    return (
        list(dict.fromkeys(odd)) if meant - set(rendered) and UNKNOWN not in rendered and TOOL not in rendered else []
    )


def _check(run: Run, scan: Scan) -> Iterator[Finding]:
    if offenders := Offenders(run, scan, scan.showing(Sign.UNKNOWN_ROLE)):
        names = _names(run, offenders.witness_rows)
        yield offenders.finding(
            f"{offenders.subject('is', 'are')} rendered with {agree(len(names), 'a role', 'roles')} that the chat "
            f"template does not know: {join_words(names)}",
            offenders.excerpt("written as it was given", Sign.UNKNOWN_ROLE),
            notes=["at inference the model is prompted with the template's own roles, not with these"],
            help=_ADVICE,
        )
    whole = with_source(run, scan).filter(~scan.capped, ~shows(Sign.PACKED), pl.col("roles") != 0)
    if offenders := Offenders(run, scan, matching(whole, _dropped_names, "source", "roles")):
        source, signature = offenders.witness.select("source", "roles").row(0)
        names = [f"`{name}`" for name in _dropped_names(source, signature)[:_MOST_NAMES]]
        yield offenders.finding(
            f"{offenders.subject('loses', 'lose')} turns whose role the template does not know: {join_words(names)}",
            Table({"sample": source.split(",")[:12], "tokens": [ROLE_NAMES[role] for role in unsign(signature)][:12]}),
            help=_ADVICE,
        )


@rule
@once_for_all_loaders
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
    yield from unread(run)
    for scan in readable(run):
        if not scan.sums["turns"]:
            yield skipped(scan, NO_ROLES)
        elif findings := list(_check(run, scan)):
            yield from findings
        else:
            yield Verified(
                f"all {count_of(scan.sums['turns'], 'turn')} have roles that the template knows{of_loader(run, scan)}"
            )
