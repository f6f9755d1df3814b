"""A loader's tokens at a glance."""

from dataclasses import dataclass

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.tokens.roles import ROLE_NAMES
from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.reading.run import Run


@dataclass(frozen=True)
class TokenSummary:
    """Counts over all of a loader's epochs."""

    convention: str
    rows: int
    segments: int
    tokens: int  # real ones
    padding: int
    trained: int | None  # None where the batches have no labels
    # For each role, its tokens and how many are trained. Headers and the like are under `template`.
    roles: dict[str, tuple[int, int]]
    longest: int
    rows_at_cap: int  # those that seem to be cut at that length
    pack_fill: float | None  # the share of positions that are real, where rows are packs


def token_summary(run: Run, loader: Loader) -> TokenSummary | None:
    """None for a loader that delivered no tokens, or that no model used."""
    scan = next((scan for scan in scans(run) if scan.loader is loader), None)
    if scan is None:
        return None
    sums = scan.sums
    roles = {
        role: (sums[f"{role} tokens"], sums[f"{role} trained"]) for role in ROLE_NAMES[1:] if sums[f"{role} tokens"]
    }
    if roles and not sums["unread"]:
        tokens, trained = map(sum, zip(*roles.values()))
        roles["template"] = (sums["tokens"] - tokens, max(sums["targets"] - trained, 0))
    room = max(sums["tokens"] + sums["padding"], len(scan.rows) * scan.cap, 1)
    return TokenSummary(
        convention=scan.labelling.convention,
        rows=len(scan.rows),
        segments=sums["segments"],
        tokens=sums["tokens"],
        padding=sums["padding"],
        trained=sums["targets"] if sums["labelled rows"] else None,
        roles=roles,
        longest=scan.cap,
        rows_at_cap=0 if scan.chunked else scan.rows.select(scan.truncated.sum()).item(),
        pack_fill=sums["tokens"] / room if scan.noun == "pack" else None,
    )
