import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from ranktrace.format.events import LoaderMade, PassBegan
from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, epochs, used_loaders
from ranktrace_analyzer.derived.loaders.samplers import sampling_of
from ranktrace_analyzer.derived.ranks.failures import has_failed
from ranktrace_analyzer.derived.samples.deliveries import delivered, deliveries
from ranktrace_analyzer.derived.samples.identity import (
    BY_INDEX,
    Identity,
    across_loaders,
    compares_across_loaders,
    doubt_about,
    keyed,
)
from ranktrace_analyzer.derived.samples.repeats import repeats_of
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.rules.rule import judges_evaluation, rule, tells_of_values
from ranktrace_analyzer.rules.samples.tables import SHOWN_SAMPLES, unmatchable

NEARLY_ALL = 0.95  # of a set; padding and `drop_last` change a few samples
NOTABLE_SHARE = 0.01  # of the evaluated samples; fewer hardly move a metric
TIMES_CHANCE = 3  # a count of chance duplicates is rarely so many times its mean, and as many more
_COMPARED_EPOCHS = 3  # the first and the last few; epochs of one dataset repeat one another


@dataclass
class _Overlap:
    epoch: Epoch
    identity: Identity
    evaluated: int
    leaked: pl.DataFrame  # for each evaluated sample that was trained on: its index there and here, and the ranks
    is_training_set: bool
    by_chance: float  # how many the training set's own duplicates would explain
    is_sampled: bool  # some training epochs were left out, which may have held other samples
    doubt: Skipped | None  # why finding no overlap would not show that there is none


def _training_before(run: Run, evaluation: Epoch) -> list[Epoch]:
    """The epochs that trained the evaluated model. Under k-fold, only those of the current fold."""
    earlier = [each for each in _training(run) if each.first.info.time <= evaluation.first.info.time]
    own = [each for each in earlier if each.first.models & evaluation.first.models]
    own = own or [each for each in earlier if each.first.models == earlier[-1].first.models]
    latest = {each.loader.site: each.first.info.view for each in own}
    return [each for each in own if each.first.info.view == latest[each.loader.site]]


@derived
def _training(run: Run) -> list[Epoch]:
    return [epoch for epoch in epochs(run) if epoch.phase == "train"]


def _compared(training: list[Epoch]) -> list[Epoch]:
    by_loader: dict[Loader, list[Epoch]] = {}
    for each in training:
        by_loader.setdefault(each.loader, []).append(each)
    return [each for own in by_loader.values() for each in dict.fromkeys([own[0], *own[-_COMPARED_EPOCHS:]])]


@derived
def _duplicate_share(run: Run, epoch: Epoch, key: str) -> float:
    """The chance that a new sample of this data equals one in the epoch, judged by its own duplicates."""
    rows = delivered(run, epoch)
    if rows.least(pl.col("sample")) == -1:
        rows = delivered(run, epoch, [epoch.first.rank])
    else:
        rows = rows.partitioned(pl.col("sample"), "sample", key).changed(
            lambda frame: frame.unique("sample", keep="first")
        )
    distinct, again = repeats_of(rows, pl.col(key))
    return (len(rows) - distinct + len(again)) / max(len(rows), 1)


def _tags_keep_apart(run: Run, evaluation: Epoch, training: list[Epoch]) -> bool:
    """Scalars and names that no two samples share are ids. They may be bare indices, so they can only clear a run."""
    evaluated = deliveries(run, evaluation, "tag")["tag"]
    if not evaluated.min() or 2 * evaluated.n_unique() <= len(evaluated) or _duplicate_share(run, training[0], "tag"):
        return False
    return not any(delivered(run, each).total(pl.col("tag").is_in(evaluated.implode())) for each in training)


def _doubt(run: Run, evaluation: Epoch, training: list[Epoch], identity: Identity) -> Skipped | None:
    loader = evaluation.loader
    if not compares_across_loaders(run, identity):
        return Skipped("this trace's contents depend on the collator", loader.name, "record it again")
    for epoch in (*training, evaluation):
        if (doubt := doubt_about(run, epoch, identity)) and not _tags_keep_apart(run, evaluation, training):
            return dataclasses.replace(unmatchable(run, epoch.loader, doubt), loader=loader.name)
    return None


def _overlap(run: Run, evaluation: Epoch, every: list[Epoch]) -> _Overlap | None:
    """None where it would take contents that a bundle lacks."""
    training = _compared(every)
    identity, first = across_loaders(run, [*training, evaluation]), training[0]
    if identity is None:
        return None
    evaluated = keyed(run, evaluation, identity, "sample").filter(pl.col("key") != 0)
    evaluated = evaluated.unique("key", keep="first", maintain_order=True)
    is_evaluated, hits, trained = identity.key.is_in(evaluated["key"].implode()), [], 0
    for epoch in training:
        own = delivered(run, epoch)
        hits.append(own.filter(is_evaluated).select("rank", "sample", key=identity.key))
        trained += len(own)
    found = pl.concat(hits)
    leaked = evaluated.join(found.unique("key", keep="first"), "key", suffix="_trained", maintain_order="left")
    same_view = (first.first.roots, first.first.info.view) == (evaluation.first.roots, evaluation.first.info.view)
    is_split = any(sampling_of(run, each).subsamples or sampling_of(run, each).custom for each in (first, evaluation))
    is_same = same_view and (not is_split or 2 * len(leaked) > len(evaluated))
    by_chance = 0.0
    if len(leaked) and identity is not BY_INDEX:
        by_chance = len(evaluated) * _duplicate_share(run, first, identity.columns[0])
    return _Overlap(
        evaluation,
        identity,
        len(evaluated),
        leaked,
        is_training_set=is_same or len(found) >= NEARLY_ALL * trained > 0,
        by_chance=by_chance,
        is_sampled=len(training) < len(every),
        doubt=_doubt(run, evaluation, training, identity),
    )


def _is_notable(leaked: int, evaluated: int, by_chance: float) -> bool:
    explained = TIMES_CHANCE * (by_chance + 1) if by_chance else 0
    return leaked >= max(NOTABLE_SHARE * evaluated, explained)


def _finding(overlap: _Overlap) -> Finding:
    leaked, shown = overlap.leaked, overlap.leaked.head(SHOWN_SAMPLES)
    names = {"evaluated sample": "sample", "trained as sample": "sample_trained", "on rank": "rank_trained"}
    rows = {label: [str(value) for value in shown[name]] for label, name in names.items() if shown[name].min() != -1}
    is_notable = _is_notable(len(leaked), overlap.evaluated, overlap.by_chance)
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


def _never_read(run: Run) -> LoaderMade | None:
    """A loader that was made and never read, over a dataset that no other loader read. A library may rebuild one."""
    if run.doubts or has_failed(run):
        return None
    loaders, sites = (
        {(each.rank, each.loader) for each in run.all(PassBegan)},
        {each.site for each in run.all(PassBegan)},
    )
    made = run.all(LoaderMade)
    read = {(each.rank, each.dataset) for each in made if (each.rank, each.loader) in loaders}
    return next((each for each in made if (each.rank, each.dataset) not in read and each.site not in sites), None)


def _wrong_loader(overlap: _Overlap, unread: LoaderMade) -> Finding:
    leak = _finding(overlap)
    message = f"every evaluation reads the training set, and the loader made at {unread.site} is never read"
    advice = "see that the evaluation iterates the held-out loader"
    return dataclasses.replace(leak, message=message, severity="warning", notes=[leak.message], help=advice)


def _judge(run: Run, overlap: _Overlap, has_held_out: bool) -> Iterator[Outcome]:
    name, leaked, evaluated = overlap.epoch.loader.name, len(overlap.leaked), overlap.evaluated
    if overlap.is_training_set or (has_held_out and leaked >= NEARLY_ALL * evaluated > 0):
        yield Inapplicable(f"the {name} loader scores the training set", name)
        return
    if leaked:
        yield _finding(overlap)
    if overlap.doubt:
        yield overlap.doubt
        return
    samples = count_of(evaluated, "evaluated sample")
    if overlap.identity is BY_INDEX:
        samples = count_of(evaluated, "evaluated index", "evaluated indices")
    statement = (
        f"{evaluated - leaked:,} of {samples} were not trained on" if leaked else f"none of {samples} was trained on"
    )
    yield Verified(statement, name, evaluated, evaluated, "sampled" if overlap.is_sampled else "observed")


@tells_of_values
@judges_evaluation
@rule
def train_eval_leak(run: Run) -> Iterator[Outcome]:
    """Evaluated samples were trained on.

    ## What it checks

    With all ranks pooled, it looks for samples that an evaluation shares with the training before it. Samples are
    matched by content, by `--id-field`, or by index where both loaders read one dataset. A pass with no backward is an
    evaluation. It also warns if every evaluation reads the training set, while another loader is made and never read.

    ## Usual causes

    - Each rank splits the data with its own seed, so one rank trains on what another evaluates.
    - The evaluation set is a slice of the training set, or the split was made again after a resume.

    ## How to fix it

    Split once, with a fixed seed, and remove duplicates first.

    ## What it leaves alone

    Scoring the whole training set, or a part of it beside a held-out set; reference passes before training; k-fold.
    An overlap under 1%, or one that the data's own duplicates explain, is a note.
    """
    if run.window and run.window.start:
        # A leak would pass, and scoring a part of the training set would look like one.
        names = (each.name for each in used_loaders(run) if each.phase == "evaluate")
        yield from (Skipped("the training before these steps was not read", name) for name in names)
        return
    overlaps, evaluations = [], 0
    for loader in used_loaders(run):
        latest = max(reversed(loader.epochs), key=lambda epoch: epoch.first.batches)
        if loader.phase != "evaluate" or not (training := _training_before(run, latest)):
            continue
        evaluations += 1
        if overlap := _overlap(run, latest, training):
            overlaps.append(overlap)
        else:
            yield Skipped(NEEDS_VALUES, loader.name)
    only_scores_training = overlaps and all(each.is_training_set and len(each.leaked) for each in overlaps)
    if only_scores_training and len(overlaps) == evaluations and (unread := _never_read(run)):
        yield _wrong_loader(overlaps[0], unread)
        return
    has_held_out = any(2 * len(each.leaked) < each.evaluated for each in overlaps)
    for overlap in overlaps:
        yield from _judge(run, overlap, has_held_out)
