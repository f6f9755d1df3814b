from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, epochs, used_loaders
from ranktrace_analyzer.derived.loaders.samplers import claims_of, draws_random_numbers
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX, deliveries
from ranktrace_analyzer.derived.samples.tally import tally_of
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.rules import rule, tells_of_values
from ranktrace_analyzer.rules.samples.tables import SHOWN_SAMPLES

_NEARLY_ALL, _NOTABLE_SHARE = 0.95, 0.01
_COMPARED_EPOCHS = 3  # the first and the last few; epochs of one dataset repeat one another


@dataclass
class _Overlap:
    epoch: Epoch
    evaluated: int
    leaked: pl.DataFrame  # for each evaluated sample that was trained on: its index there and here, and the ranks
    is_training_set: bool
    by_chance: float = 0  # how many the training set's own duplicates would explain
    is_blind: bool = False


def _training_before(run: Run, evaluation: Epoch) -> list[Epoch]:
    """The epochs that trained the evaluated model. Under k-fold, only those of the current fold."""
    earlier = [each for each in epochs(run)[: epochs(run).index(evaluation)] if each.phase == "train"]
    own = [each for each in earlier if each.first.models & evaluation.first.models]
    own = own or [each for each in earlier if each.first.models == earlier[-1].first.models]
    latest = {each.loader.site: each.first.info["view"] for each in own}
    by_loader: dict[Loader, list[Epoch]] = {}
    for each in own:
        if each.first.info["view"] == latest[each.loader.site]:
            by_loader.setdefault(each.loader, []).append(each)
    return [each for own in by_loader.values() for each in dict.fromkeys([own[0], *own[-_COMPARED_EPOCHS:]])]


@derived
def _duplicate_share(run: Run, epoch: Epoch, key: str) -> float:
    """The chance that a new sample of this data equals one in the epoch, judged by its own duplicates."""
    frame = deliveries(run, epoch, "sample", key)
    frame = frame.unique("sample") if frame["sample"].min() != -1 else frame.filter(rank=epoch.first.rank)
    return int(frame[key].is_duplicated().sum()) / max(len(frame), 1)


def _tags_keep_apart(run: Run, evaluation: Epoch, training: list[Epoch]) -> bool:
    """Scalars and names that no two samples share are ids. They may be bare indices, so they can only clear a run."""
    evaluated = deliveries(run, evaluation, "tag")["tag"]
    if not evaluated.min() or 2 * evaluated.n_unique() <= len(evaluated) or _duplicate_share(run, training[0], "tag"):
        return False
    return not any(deliveries(run, each, "tag")["tag"].is_in(evaluated.implode()).any() for each in training)


def _overlap(run: Run, evaluation: Epoch, training: list[Epoch]) -> _Overlap | None:
    """None where it would take contents that a bundle lacks."""
    first = training[0]
    tally = tally_of(run, first)
    # Indices name the same samples only within one dataset object, and only if every rank holds the same one.
    by_index = all(each.first.roots == evaluation.first.roots for each in training) and tally is not None
    stable = not any(draws_random_numbers(run, each) for each in (*training, evaluation))
    by_index = by_index and not (stable and run.has_values) and tally is not None and tally.relation == "shared"
    if not by_index and not run.has_values:
        return None
    column = "tag" if run.info["id_field"] else "content"
    key = (ROOT_INDEX + 1 if by_index else pl.col(column)).alias("key")

    def keyed(epoch: Epoch) -> pl.DataFrame:
        return deliveries(run, epoch, "part", "sample", column).select("rank", "sample", key).filter(pl.col("key") != 0)

    evaluated = keyed(evaluation).unique("key", keep="first", maintain_order=True)
    wanted, hits, trained = evaluated["key"].implode(), [], 0
    for epoch in training:
        own = keyed(epoch)
        hits.append(own.filter(pl.col("key").is_in(wanted)))
        trained += len(own)
    found = pl.concat(hits)
    leaked = evaluated.join(found.unique("key", keep="first"), "key", suffix="_trained", maintain_order="left")
    same_view = (first.first.roots, first.first.info["view"]) == (evaluation.first.roots, evaluation.first.info["view"])
    is_split = any(claims_of(run, each).subsamples or claims_of(run, each).custom for each in (first, evaluation))
    is_same = same_view and (not is_split or 2 * len(leaked) > len(evaluated))
    is_training_set = is_same or len(found) >= _NEARLY_ALL * trained > 0
    by_chance = len(evaluated) * _duplicate_share(run, first, column) if len(leaked) and not by_index else 0
    is_blind = not len(evaluated) or not (by_index or stable or column == "tag")
    is_blind = is_blind and not _tags_keep_apart(run, evaluation, training)
    return _Overlap(evaluation, len(evaluated), leaked, is_training_set, by_chance, is_blind)


def _finding(overlap: _Overlap) -> Finding:
    leaked, shown = overlap.leaked, overlap.leaked.head(SHOWN_SAMPLES)
    names = {"evaluated sample": "sample", "trained as sample": "sample_trained", "on rank": "rank_trained"}
    rows = {label: [str(value) for value in shown[name]] for label, name in names.items() if shown[name].min() != -1}
    is_notable = len(leaked) >= max(
        _NOTABLE_SHARE * overlap.evaluated, 3 * overlap.by_chance + 3 * bool(overlap.by_chance)
    )
    return Finding(
        f"{len(leaked):,} of {count_of(overlap.evaluated, 'evaluated sample')} were trained on",
        severity="warning" if is_notable else "note",
        ranks=leaked["rank"].unique().to_list(),
        dataset=overlap.epoch.loader.name,
        samples=leaked["sample"],
        count=len(leaked),
        where=overlap.epoch.where,
        evidence=[Table(rows)] if len(rows) > 1 else [],
        notes=[] if is_notable else ["so few may be the data's own duplicates"],
        help="split once, with one fixed seed on every rank, and remove duplicates before splitting",
    )


@tells_of_values
@rule
def train_eval_leak(run: Run) -> Iterator[Outcome]:
    """Evaluated samples were trained on.

    ## What it checks

    With all ranks pooled, it looks for samples that an evaluation shares with the training before it. Samples are
    matched by content, by `--id-field`, or by index where both loaders read one dataset.

    ## Usual causes

    - Each rank splits the data with its own seed, so one rank trains on what another evaluates.
    - The evaluation set is a slice of the training set, or the split was made again after a resume.

    ## How to fix it

    Split once, with a fixed seed, and remove duplicates first.

    ## What it leaves alone

    Scoring the whole training set, or a part of it beside a held-out set; reference passes before training; k-fold.
    An overlap under 1%, or one that the data's own duplicates explain, is a note.
    """
    compared = []
    for loader in used_loaders(run):
        latest = max(reversed(loader.epochs), key=lambda epoch: epoch.first.batches)
        if loader.phase == "evaluate" and (training := _training_before(run, latest)):
            compared.append(_overlap(run, latest, training))
    overlaps = list(filter(None, compared))
    if len(overlaps) < len(compared):
        yield Skipped(NEEDS_VALUES)
    has_held_out = any(2 * len(each.leaked) < each.evaluated for each in overlaps)
    for overlap in overlaps:
        name, is_all = overlap.epoch.loader.name, len(overlap.leaked) >= _NEARLY_ALL * overlap.evaluated > 0
        if overlap.is_training_set or is_all and has_held_out:
            yield Skipped(f"the {name} loader scores the training set")
        elif len(overlap.leaked) and (finding := _finding(overlap)):
            yield finding
            if finding.severity == "note":
                yield Verified(f"{overlap.evaluated - len(overlap.leaked):,} {name} samples were not trained on")
        elif overlap.is_blind:
            yield Skipped("fetching is random, so contents cannot be matched; name sample ids with `record --id-field`")
        elif not run.has_values:
            indices = count_of(overlap.evaluated, f"{name} index", f"{name} indices")
            yield Verified(f"none of {indices} was trained on")
        else:
            yield Verified(f"none of {count_of(overlap.evaluated, f'{name} sample')} was trained on")
    if not compared:
        yield Skipped("needs an evaluation after training")
