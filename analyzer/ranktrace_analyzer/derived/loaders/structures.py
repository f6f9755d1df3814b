"""The structures of a loader's batches: their containers, fields and types."""

from dataclasses import dataclass, field

import polars as pl

from ranktrace.format.events import Structure
from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, epoch_of_pass
from ranktrace_analyzer.derived.loaders.layout import known_layout
from ranktrace_analyzer.findings.wording import count_of, join_words
from ranktrace_analyzer.reading.processes import parse_json
from ranktrace_analyzer.reading.run import Run, derived

Shapes = dict[str, list[int]]
_SHOWN_ENTRIES = 8


@dataclass
class Use:
    """One structure, the first batch that had it, and how many did."""

    structure: Structure
    shapes: Shapes
    epoch: Epoch
    rank: int
    batch: int
    count: int = 0
    ranks: list[int] = field(default_factory=list)


@derived
def _events(run: Run) -> dict[tuple[int, int], Structure]:
    return {(event.rank, event.id): event for event in run.all(Structure)}


def _shapes(structure: Structure, text: str) -> Shapes:
    shapes = parse_json(f'{{"shapes": {text}}}', "the batches table")["shapes"]
    return dict(zip((path for path, _, _ in structure.fields), shapes))


def structure_at(run: Run, rank: int, pass_id: int, batch: int) -> tuple[Structure, Shapes] | None:
    batches = run.with_rank(rank, "batches").table("batches", "pass_id", "batch", "structure", "shapes")
    rows = batches.filter(rank=rank, pass_id=pass_id, batch=batch)
    structure = _events(run).get((rank, rows["structure"][0])) if len(rows) else None
    return (structure, _shapes(structure, rows["shapes"][0])) if structure else None


def _first_uses(batches: pl.DataFrame) -> pl.DataFrame:
    groups = batches.filter(pl.col("rows") > 0).group_by("rank", "pass_id", "structure", maintain_order=True)
    firsts = groups.agg(pl.col("batch", "shapes").first(), pl.len())
    # A string would keep all those that were read with it in memory.
    return firsts.with_columns(pl.Series("shapes", firsts["shapes"].to_list(), pl.String))


@derived
def _uses(run: Run) -> dict[Loader, list[Use]]:
    groups = run.collect(_first_uses, "batches", "pass_id", "batch", "structure", "shapes", "rows")
    layout = known_layout(run)
    # Pipeline stages may each load only the fields that they need.
    stages = {group[0] for group in layout.groups(run.ranks)} if layout and layout.has_stages else None
    found: dict[Loader, dict[str, Use]] = {}
    for rank, pass_id, number, batch, shapes, count in groups.iter_rows():
        epoch, structure = epoch_of_pass(run).get((rank, pass_id)), _events(run).get((rank, number))
        if epoch and structure and (stages is None or rank in stages):
            own, key = found.setdefault(epoch.loader, {}), repr([structure.fields, len(structure.streams)])
            if key not in own:
                own[key] = Use(structure, _shapes(structure, shapes), epoch, rank, batch)
            own[key].count += count
            if rank not in own[key].ranks[-1:]:
                own[key].ranks.append(rank)
    return {loader: sorted(own.values(), key=lambda use: -use.count) for loader, own in found.items()}


def structures_of(run: Run, loader: Loader) -> list[Use]:
    """The commonest first."""
    return _uses(run).get(loader, [])


def _describe_field(dtype: str, shape: list[int]) -> str:
    if len(shape) == 1:
        nouns = (noun for word, noun in (("int", "integer"), ("float", "float"), ("str", "string")) if word in dtype)
        return count_of(shape[0], next(nouns, "value"))
    return f"{dtype} {shape}" if shape else dtype


def describe(structure: Structure, shapes: Shapes, with_types: bool = False, path: str = "") -> str:
    """`a list: a dict (input_ids, attention_mask) and 4 integers`."""
    types = {name: dtype for name, dtype, _ in structure.fields}
    kind = structure.containers.get(path)
    if kind is None:
        return _describe_field(types.get(path, "nothing"), shapes.get(path, []))
    prefix = f"{path}." if path else ""
    inside = (name.removeprefix(prefix) for name in (*types, *structure.containers) if name.startswith(prefix))
    names = list(dict.fromkeys(name.partition(".")[0] for name in inside if name))[:_SHOWN_ENTRIES]
    if kind in ("list", "tuple"):
        entries = [describe(structure, shapes, with_types, prefix + name) for name in names]
        return f"a {kind}: {join_words(entries)}" if not path else f"a {kind} ({', '.join(entries)})"
    entries = [f"{name}: {types[prefix + name]}" if with_types and prefix + name in types else name for name in names]
    return f"{'an' if kind == 'object' else 'a'} {kind} ({', '.join(entries)})"
