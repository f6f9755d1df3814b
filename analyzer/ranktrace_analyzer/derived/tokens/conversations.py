"""Conversations as the job holds them, before they become tokens."""

from collections.abc import Callable

import polars as pl

from ranktrace_analyzer.derived.samples.stored import all_samples
from ranktrace_analyzer.derived.tokens.row_samples import sample_finder
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.roles import ASSISTANT, TOOL, USER, roles_from
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.run import Run, derived


@derived
def has_sources(run: Run) -> bool:
    return all_samples(run).total(pl.col("roles").is_not_null()) > 0


@derived
def with_source(run: Run, scan: Scan) -> Pieces:
    """The rows whose fetched sample held a conversation, with its role names as `source`, and their `epoch`."""
    if not has_sources(run):
        return scan.kept.head(0).changed(lambda rows: rows.with_columns(epoch=0, source=pl.lit("")))
    finder = sample_finder(run, scan.loader)

    def add_source(rows: pl.DataFrame) -> pl.DataFrame:
        found = finder.add_to(rows.rename({"roles": "rendered"}), "roles")
        return found.rename({"roles": "source"}).rename({"rendered": "roles"}).drop_nulls("source")

    return scan.kept.changed(add_source)


def _passing(kinds: pl.DataFrame, test: Callable[..., object]) -> pl.DataFrame:
    """Few combinations occur, and each is tested once."""
    kinds = kinds.unique()
    return kinds.filter(pl.Series([bool(test(*kind)) for kind in kinds.iter_rows()], dtype=pl.Boolean))


def matching(rows: pl.DataFrame, test: Callable[..., object], *columns: str) -> pl.DataFrame:
    """The rows that pass a test of some columns."""
    passing = _passing(rows.select(columns), test)
    return rows.join(passing, list(columns), "semi", maintain_order="left") if len(passing) else rows.clear()


def matching_sources(rows: Pieces, kept: pl.Expr, test: Callable[[str, int], object]) -> pl.DataFrame:
    """Epoch by epoch, the `kept` rows of `with_source` that pass a test of their `source` and `roles`."""
    columns = ["source", "roles"]
    passing = _passing(rows.collect(lambda frame: frame.filter(kept).select(columns).unique()), test)
    if not len(passing):
        return rows.head(0).read()
    return rows.matching(passing, columns).filter(kept).sort("epoch", maintain_order=True)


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
