"""Conversations as the job holds them, before they become tokens."""

from collections.abc import Callable

import polars as pl

from ranktrace_analyzer.derived.tokens.row_samples import with_samples
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.roles import ASSISTANT, TOOL, USER, roles_from
from ranktrace_analyzer.reading.run import Run, derived


@derived
def has_sources(run: Run) -> bool:
    return any(chunk["roles"].null_count < len(chunk) for _, chunk in run.chunks("samples", "roles"))


@derived
def with_source(run: Run, scan: Scan) -> pl.DataFrame:
    """The rows whose fetched sample held a conversation, with its role names as `source`."""
    if not has_sources(run):
        return scan.rows.clear().with_columns(source=pl.lit(""))
    rows = with_samples(run, scan.loader, scan.rows.rename({"roles": "rendered"}), "roles")
    return rows.rename({"roles": "source"}).rename({"rendered": "roles"}).drop("epoch").drop_nulls("source")


def matching(rows: pl.DataFrame, test: Callable[..., object], *columns: str) -> pl.DataFrame:
    """The rows that pass a test of some columns. Few combinations occur, and each is tested once."""
    kinds = rows.select(columns).unique()
    passing = kinds.filter(pl.Series([bool(test(*kind)) for kind in kinds.iter_rows()], dtype=pl.Boolean))
    return rows.join(passing, list(columns), "semi", maintain_order="left") if len(passing) else rows.clear()


def first_repeat(names: str) -> int | None:
    """The first user or assistant turn that repeats the role before it."""
    roles, spoken = [*roles_from(names), 0], names.split(",")
    for at in range(1, len(spoken)):
        calls = roles[at] == ASSISTANT and roles[at + 1] == TOOL
        if spoken[at] == spoken[at - 1] and roles[at] in (USER, ASSISTANT) and not calls:
            return at
    return None


def roles_table(rows: dict[str, list[str]], marked: int, caption: str) -> Table:
    """Some conversations' roles around one turn."""
    first = max(marked - 8, 0)
    rows = {"turn": [str(at) for at in range(max(map(len, rows.values())))]} | rows
    return Table({label: cells[first : marked + 4] for label, cells in rows.items()}, [marked - first], caption)
