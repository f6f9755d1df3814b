"""Where one sample was delivered, and which samples made up one step."""

from collections.abc import Iterator

import polars as pl

from ranktrace.format.tables import NO_STEP, REMOVED, UNKNOWN_ROW
from ranktrace_analyzer.derived.loaders.epochs import Epoch, epoch_of_pass, loaders
from ranktrace_analyzer.derived.loaders.steps import BATCH, batches_of, step_of
from ranktrace_analyzer.derived.origins.rows import name_origins, origins_of
from ranktrace_analyzer.derived.samples.deliveries import as_recorded, deliveries
from ranktrace_analyzer.derived.samples.indices import keyed_passes
from ranktrace_analyzer.derived.tokens.strips import strips_of
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.evidence import Evidence, Lines, Table
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.showing.losses import Section, describe_loss, step_losses, visit_losses

_SHOWN_PLACES, _SHOWN_VERSIONS = 50, 3


def _text(run: Run, epoch: Epoch, delivery: dict) -> list[Evidence]:
    rank = delivery["rank"]
    return [*strips_of(run, rank, epoch.passes[rank].id, delivery["batch"], delivery["slot"])]


def _places(run: Run, found: list[tuple[Epoch, dict]]) -> Table:
    places = [(each["rank"], epoch.passes[each["rank"]].id, each["batch"], each["slot"]) for epoch, each in found]
    visits = pl.DataFrame(places[:_SHOWN_PLACES], dict.fromkeys((*BATCH, "slot"), pl.Int32), orient="row")
    losses = visit_losses(run, found[0][0].loader, visits) if run.has_losses else {}
    rows = {"": ["rank", "step", "batch", "row", "content", *["loss"] * bool(losses)]}
    versions: dict[int, int] = {}
    for number, (epoch, each) in enumerate(found[:_SHOWN_PLACES]):
        step = step_of(run, *places[number][:3])
        row = {REMOVED: "removed", UNKNOWN_ROW: "?"}.get(each["row"], each["row"])
        version = f"version {versions.setdefault(each['content'], len(versions) + 1)}" if each["content"] else "unknown"
        cells = (
            each["rank"],
            step if epoch.phase == "train" and step is not None else "-",
            each["batch"],
            row,
            version,
        )
        loss = [describe_loss(losses.get(places[number]))] if losses else []
        rows[f"{number + 1}. {epoch.label}"] = [*map(str, cells), *loss]
    return Table(rows, caption=f"and {len(found) - _SHOWN_PLACES:,} more" if len(found) > _SHOWN_PLACES else "")


def _may_have_ids(run: Run) -> bool:
    return bool(run.info.id_field) or any(loader.first.info.stream for loader in loaders(run))


def _drawn(run: Run, epoch: Epoch, is_keyed: bool, columns: tuple[str, ...]) -> pl.DataFrame:
    """A sample that was drawn by its record number is looked up by that."""
    if is_keyed:
        return as_recorded(run, list(epoch.passes.values()), *columns)
    return deliveries(run, epoch, *columns)


def sample_sections(run: Run, sample: str, rank: int | None) -> Iterator[Section]:
    """`sample` is a root index, or else a value of the id field."""
    is_index = sample.isascii() and sample.isdecimal() and int(sample) < 2**63
    wanted = pl.col("sample") == int(sample) if is_index else pl.col("id") == sample
    if is_index and _may_have_ids(run):  # a stream's ids may be numbers
        wanted |= (pl.col("sample") < 0) & (pl.col("id") == sample)
    wanted &= pl.lit(True) if rank is None else pl.col("rank") == rank
    columns: tuple[str, ...] = ("batch", "slot", "row", "sample", "content")
    if _may_have_ids(run) or not is_index:
        columns += ("id",)
    shown = False
    for loader in loaders(run):
        is_keyed = (loader.first.rank, loader.first.id) in keyed_passes(run)
        frames = ((epoch, _drawn(run, epoch, is_keyed, columns).filter(wanted)) for epoch in loader.epochs)
        if found := [(epoch, each) for epoch, frame in frames for each in frame.iter_rows(named=True)]:
            shown, first = True, found[0][1]
            names = [f"sample {first['sample']}"] if first["sample"] >= 0 else []
            if first.get("id"):
                names.append(f"id {first['id']}")
            if origins := origins_of(run, loader, [first["sample"]]).get(first["sample"]):
                names.append(f"from {name_origins(origins)}")
            name = ", ".join(names)
            yield f"{loader.name} {name}: {count_of(len(found), 'delivery', 'deliveries')}", [_places(run, found)]
            versions = {each["content"]: (epoch, each) for epoch, each in reversed(found)}
            contents = list(dict.fromkeys(each["content"] for _, each in found))[:_SHOWN_VERSIONS]
            for number, content in enumerate(contents, 1):
                if text := _text(run, *versions[content]):
                    yield f"text of version {number}", text
    if not shown:
        streams = any(loader.first.info.stream for loader in loaders(run))
        hint = ". A stream has no indices: use --step, or record with --id-field" if streams else ""
        to_rank, within = "" if rank is None else f" to rank {rank}", "" if run.window is None else " in these steps"
        raise RanktraceError(f"sample {sample} was not delivered{to_rank}{within}{hint}")


def _token_counts(run: Run, rank: int, batches: pl.DataFrame) -> dict[tuple[int, int], tuple[int, int | None]]:
    chunks = run.processes[rank].chunks("sequences", ["pass_id", "batch", "length", "labels"])
    own = [pl.DataFrame(chunk).join(batches, ["pass_id", "batch"], "semi") for chunk in chunks]
    groups = pl.concat(own).group_by("pass_id", "batch") if own else ()
    return {
        key: (int(rows["length"].sum()), int(rows["labels"].sum()) if rows["labels"].count() else None)
        for key, rows in groups
    }


def step_sections(run: Run, step: int, rank: int | None) -> Iterator[Section]:
    """With a rank, the text of all its samples; otherwise of those with the largest losses."""
    training = [batches_of(run, loader) for loader in loaders(run) if loader.phase == "train"]
    if not training:
        raise RanktraceError("the run has no steps: nothing was trained")
    every = pl.concat(training).select(*BATCH, "step").filter(pl.col("step") != NO_STEP)
    chosen = every.filter(pl.col("step") == step, *([] if rank is None else [pl.col("rank") == rank])).sort(pl.all())
    if not len(chosen):
        steps = "steps" if run.window is None else "the steps that were read"
        known = f"{steps} run from {every['step'].min()!r} to {every['step'].max()!r}"
        raise RanktraceError(f"no batch was used in step {step}{'' if rank is None else f' on rank {rank}'}; {known}")
    lines, texts = [], []
    in_epoch: dict[Epoch, pl.DataFrame] = {}
    columns = ("batch", "slot", "sample", "id") if _may_have_ids(run) else ("batch", "slot", "sample")
    for (own_rank,), batches in chosen.group_by("rank", maintain_order=True):
        counts = _token_counts(run, own_rank, batches)
        for _, pass_id, batch, _ in batches.iter_rows():
            epoch = epoch_of_pass(run)[own_rank, pass_id]
            if epoch not in in_epoch:
                in_epoch[epoch] = deliveries(run, epoch, *columns).join(
                    chosen, ["rank", "batch"], "semi", maintain_order="left"
                )
            samples = in_epoch[epoch].filter(rank=own_rank, batch=batch).rows(named=True)
            names = [each.get("id") or (str(each["sample"]) if each["sample"] >= 0 else "") for each in samples]
            held = f"samples {', '.join(names)}" if all(names) else f"{count_of(len(names), 'sample')} of a stream"
            tokens, trained = counts.get((pass_id, batch), (None, None))
            sizes = (
                "" if tokens is None else f" ({tokens:,} tokens{'' if trained is None else f', {trained:,} labelled'})"
            )
            lines.append(f"rank {own_rank}, {epoch.loader.name} {epoch.label}, batch {batch}{sizes}: {held}")
            for name, each in zip(names, samples if rank is not None else ()):
                title = f"sample {name}" if name else f"batch {batch}, slot {each['slot']}"
                texts.append((title, _text(run, epoch, each)))
    yield f"step {step}: {count_of(len(chosen), 'batch')}", [Lines(lines)]
    yield from step_losses(run, step, rank)
    yield from (section for section in texts if section[1])
