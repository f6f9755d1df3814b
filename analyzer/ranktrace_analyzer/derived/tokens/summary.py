"""A loader's tokens at a glance."""

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.findings.pictures import TokenSummary
from ranktrace_analyzer.findings.roles import ROLE_NAMES
from ranktrace_analyzer.reading.run import Run


def token_summary(run: Run, loader: Loader) -> TokenSummary | None:
    """None for a loader that delivered no tokens, or that no model used."""
    scan = scan_of(run, loader)
    if scan is None:
        return None
    counts = scan.counts
    present = sorted(role for role, tokens in counts.role_tokens.items() if tokens)
    roles = {ROLE_NAMES[role]: (counts.role_tokens[role], counts.role_targets[role]) for role in present}
    if roles and not counts.unread_rows:
        tokens, trained = map(sum, zip(*roles.values()))
        roles["template"] = (counts.tokens - tokens, max(counts.targets - trained, 0))
    room = max(counts.tokens + counts.padding, counts.rows * scan.longest, 1)
    cut = None
    if scan.shows_cuts and not scan.chunked:
        cut = scan.kept.total(scan.truncated)
    return TokenSummary(
        convention=scan.labelling.convention,
        rows=counts.rows,
        segments=counts.segments,
        tokens=counts.tokens,
        padding=counts.padding,
        trained=counts.targets if counts.labelled_rows else None,
        roles=roles,
        longest=scan.longest,
        rows_at_cap=cut,
        pack_fill=counts.tokens / room if scan.noun == "pack" else None,
    )
