import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, training_loaders, used_loaders
from ranktrace_analyzer.derived.loaders.samplers import draws_random_numbers
from ranktrace_analyzer.derived.loaders.structures import structures_of
from ranktrace_analyzer.derived.samples.deliveries import delivered, has_indices
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, some_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import judges_evaluation, rule, tells_of_values

_COMPARED_SAMPLES = 1000
_SAMPLE = ("part", "sample")


def _first_visits(run: Run, epoch: Epoch, rank: int) -> pl.DataFrame:
    head = delivered(run, epoch, [rank]).head(_COMPARED_SAMPLES).read(*_SAMPLE, "content")
    return head.filter(pl.col("sample") >= 0, pl.col("content") != 0).unique(_SAMPLE, keep="first")


def _split_from(run: Run, loader: Loader) -> Loader | None:
    """The training loader that reads another part of the same dataset object."""
    own = loader.first
    for other in training_loaders(run):
        has_own_list = own.setting("listed") is not None and other.first.info.loader != own.info.loader
        if other.first.roots == own.roots and (other.first.info.view != own.info.view or has_own_list):
            return other
    return None


def _classifies_one_view(run: Run, loader: Loader) -> bool:
    """Self-supervised objectives are random by nature: they have no class, or several views of each sample."""
    for use in structures_of(run, loader):
        inputs = [rank for _, dtype, rank in use.structure.fields if "float" in dtype and rank > 1]
        if use.structure.class_label is None or len(inputs) != len(set(inputs)):
            return False
    return True


def _finding(run: Run, earlier: Epoch, later: Epoch, both: pl.DataFrame, changed: pl.DataFrame) -> Finding:
    loader = later.loader
    compared = some_of(len(changed), count_of(len(both), "compared sample"), len(both))
    finding = Finding(
        f"evaluation samples are randomly transformed: {compared} changed from {earlier.label} to {later.label}",
        "note",
        ranks=later.ranks,
        dataset=loader.name,
        samples=changed["sample"],
        where=later.where,
        notes=["fetching them draws random numbers, so part of the difference between two evaluations is chance"],
        help="unless that is meant, give evaluation a transform that draws nothing",
        follows=("train-eval-leak",),
    )
    if source := _split_from(run, loader):
        finding.notes.append(f"they come from the dataset object of the {source.name} loader, at {source.site}")
        finding.help = "build the dataset twice, once with the evaluation transform, and split both by the same indices"
        if _classifies_one_view(run, loader):
            finding.severity = "warning"
    return finding


def _judge(run: Run, loader: Loader) -> Outcome:
    name = loader.name
    drawing = [epoch for epoch in loader.epochs if draws_random_numbers(run, epoch) and has_indices(run, epoch)]
    if not drawing:
        return Inapplicable(f"fetching by index moved no random generator of the {name} loader", name)
    earlier, later = drawing[0], drawing[-1]
    if earlier.first.first_step == later.first.first_step:  # several passes over one model may be averaged on purpose
        return Inapplicable(f"the {name} loader draws random numbers, and was not read again after more training", name)
    if not run.has_values:
        return Skipped(NEEDS_VALUES, name)
    rank = later.first.rank
    both = _first_visits(run, earlier, rank).join(_first_visits(run, later, rank), _SAMPLE)
    changed = both.filter(pl.col("content") != pl.col("content_right"))
    if len(changed):
        return _finding(run, earlier, later, both, changed)
    statement = f"{count_of(len(both), 'sample')} went to the collator alike in {earlier.label} and {later.label}"
    return Verified(statement, name, len(both), later.length, basis="sampled")


@judges_evaluation
@tells_of_values
@rule
def random_evaluation(run: Run) -> list[Outcome]:
    """Evaluation samples get the random augmentation that was meant for training.

    ## What it checks

    Where fetching for evaluation moves a random generator, it compares up to 1,000 samples between the first pass and
    the last. If they changed, that is a note. It is a warning if they have a class and one input, and were split from
    the dataset object that is trained on.

    ## Usual causes

    - `random_split`, `Subset` or `SubsetRandomSampler` is applied to a dataset that already has the training transform.
    - The training transform is passed to both datasets.

    ## How to fix it

    Build the dataset once for each transform, and split both by the same indices.

    ## What it leaves alone

    Test-time augmentation, whose passes have no training between them; a transform that is seeded by the sample; masks
    that a collator draws; streams. Self-supervised views, and noise or crops in a dataset of its own, get only a note.
    """
    return [_judge(run, loader) for loader in used_loaders(run) if loader.phase == "evaluate"]
