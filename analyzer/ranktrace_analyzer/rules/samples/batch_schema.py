from collections.abc import Iterator

from ranktrace.format.events import Model
from ranktrace.format.tables import DECODER
from ranktrace_analyzer.derived.loaders.batch_keys import data_paths
from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass, used_loaders
from ranktrace_analyzer.derived.loaders.structures import Use, describe, structure_at, structures_of
from ranktrace_analyzer.derived.ranks.failures import Failure, fatal_failures
from ranktrace_analyzer.derived.samples.deliveries import place_of
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Severity, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, join_words
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule

_MISUSE_ERRORS = ("KeyError", "TypeError", "AttributeError", "ValueError")
_NOT_ARRAYS = ("list", "str", "NoneType")


def _misuse(run: Run, failure: Failure) -> Finding | None:
    misuse, (pass_id, batch) = failure.event.misuse, failure.event.place
    found = structure_at(run, failure.rank, pass_id, batch) if misuse and failure.rank is not None else None
    if not misuse or found is None or failure.rank is None:
        return None
    structure, shapes = found
    names = {path.rpartition(".")[2] for path, _, _ in structure.fields}
    is_dict = structure.containers.get("") == "dict"
    asks = {
        "key": f"asks it for `{misuse.key}`" if is_dict else f"indexes it by name (`{misuse.key}`)",
        "attribute": f"asks it for the attribute `{misuse.key}`",
        "keywords": "passes it as keyword arguments, which the callee does not take",
        "unpack": f"unpacks it into {count_of(misuse.count, 'value')}",
    }[misuse.how]
    absent = [f"`{key}`" for key in misuse.wanted if key not in names]
    notes = [f"unwrapping it is not enough: it has no {join_words(absent)}"] if absent and not is_dict else []
    epoch = epoch_of_pass(run).get((failure.rank, pass_id))
    needs = f": it needs {join_words([f'`{key}`' for key in misuse.wanted])}" if misuse.wanted else ""
    return Finding(
        f"the loader delivered {describe(structure, shapes)}, and the failing line {asks}",
        ranks=[failure.rank],
        dataset=epoch.loader.name if epoch else None,
        where=f"{failure.line}, batch {batch}" + (f" of the loader made at {epoch.loader.site}" if epoch else ""),
        notes=notes,
        help=f"use the dataset class and collator that this training step was written for{needs}",
    )


def _difference(run: Run, usual: Use, odd: Use) -> tuple[str, Severity] | None:
    one, other = ({path: (dtype, ndim) for path, dtype, ndim in use.structure.fields} for use in (usual, odd))
    data = data_paths(run, usual.structure) | data_paths(run, odd.structure)
    for path in sorted((one.keys() & other.keys()) - data):
        # A list of lists becomes an array whenever its rows happen to have one length.
        if one[path] != other[path] and one[path][0] not in _NOT_ARRAYS and other[path][0] not in _NOT_ARRAYS:
            was, becomes = one[path][0], other[path][0]
            if was == becomes:
                was, becomes = f"{one[path][1]}-dimensional", f"{other[path][1]}-dimensional"
            return f"`{path}` is {becomes}, and elsewhere {was}", "warning"
    # Numbered entries may be one a sample, and so vary with the batch.
    named = [{path for path in fields if not any(map(str.isdecimal, path.split(".")))} for fields in (one, other)]
    absent = named[0] - {*other, *odd.structure.containers}, named[1] - {*one, *usual.structure.containers}
    if absent[0] | absent[1] <= data:  # a dict with an entry for each sample
        return None
    lacks, gains = (sorted(f"`{path}`" for path in paths) for paths in absent)
    if lacks and gains:
        return f"there is {join_words(gains)} in place of {join_words(lacks)}", "warning"
    if lacks or gains:
        # Some batches of a multimodal loader rightly have no images. None should lack its labels.
        labels = {use.structure.class_label for use in (usual, odd)}
        labels |= {stream.labels for use in (usual, odd) for stream in use.structure.streams}
        severity: Severity = "warning" if labels & (absent[0] | absent[1]) else "note"
        return f"there is {'no' if lacks else 'an extra'} {join_words(lacks or gains)}", severity
    return None


def _labels_misfit(run: Run, use: Use) -> str | None:
    """Labels of another length than the ids are right only for an encoder and a decoder."""
    streams, models = use.structure.streams, run.all(Model)
    labels = next((stream.tokens for stream in streams if stream.side == DECODER), None)
    is_causal = any(model.causal for model in models) or any(stream.copy_of for stream in streams)
    if labels is None or not is_causal or any(m.encoder_decoder for m in models):
        return None
    ids, own = use.shapes[streams[0].tokens], use.shapes[labels]
    # Generation batches hold prompts and reference answers.
    if ids != own and (use.epoch.phase == "train" or any(not each.waited for each in fatal_failures(run))):
        return f"`{labels}` has shape {own} and `{streams[0].tokens}` has {ids}, but the model is a causal LM"
    return None


def _fixed_fields(run: Run, use: Use) -> set[str]:
    return {path for path, _, _ in use.structure.fields} - data_paths(run, use.structure)


def _may_have_misused(run: Run, loader: Loader) -> bool:
    """Whether the job failed on one of its batches, in a way that a wrong structure could cause."""
    for failure in fatal_failures(run):
        epoch = epoch_of_pass(run).get((failure.event.rank, failure.event.place[0]))
        if epoch and epoch.loader is loader and not failure.fetch and failure.event.type in _MISUSE_ERRORS:
            return True
    return False


def _constancy(run: Run, loader: Loader, uses: list[Use]) -> Outcome:
    usual, total = uses[0], sum(use.count for use in uses)
    if _may_have_misused(run, loader):
        return Skipped(f"the run failed on a {loader.name} batch, at a line that was not seen to use it", loader.name)
    if any(_fixed_fields(run, use) != _fixed_fields(run, usual) for use in uses):
        return Skipped(f"{loader.name} batches have entries that come and go, which may be right", loader.name)
    if total < 2:
        return Inapplicable(f"the {loader.name} loader delivered one batch", loader.name)
    data = ", apart from keys that are data" if any(data_paths(run, use.structure) for use in uses) else ""
    statement = f"all {total:,} batches are {describe(usual.structure, usual.shapes)}{data}"
    return Verified(statement, loader.name, total, loader.batches)


def _judge(run: Run, loader: Loader) -> Iterator[Outcome]:
    uses = structures_of(run, loader)
    findings = []
    for use in uses:
        if message := _labels_misfit(run, use):
            where = place_of(run, use.epoch, use.rank, use.batch)
            help = "put the prompt and the answer in one row, and mask the prompt's labels with -100"
            findings.append(Finding(message, ranks=use.ranks, dataset=loader.name, where=where, help=help))
        elif difference := _difference(run, uses[0], use):
            rows = {
                f"{count_of(each.count, 'batch')}": [describe(each.structure, each.shapes, True)]
                for each in (uses[0], use)
            }
            findings.append(
                Finding(
                    f"the batch structure changes: in {count_of(use.count, 'batch')}, {difference[0]}",
                    severity=difference[1],
                    ranks=use.ranks,
                    dataset=loader.name,
                    count=use.count,
                    where=place_of(run, use.epoch, use.rank, use.batch),
                    evidence=[Table(rows)],
                    help="make the dataset return the same fields and types for every sample",
                    follows=("empty-pack",) if not all(map(all, use.shapes.values())) else (),
                )
            )
    yield from sorted(findings, key=lambda finding: finding.severity == "note")[:1]
    if uses and all(finding.severity == "note" for finding in findings):
        yield _constancy(run, loader, uses)


@rule
def batch_schema(run: Run) -> Iterator[Outcome]:
    """A batch is not what its consumer expects, or its structure changes.

    ## What it checks

    After a crash, whether the failing line asked the delivered batch for a key, an attribute or a number of values
    that it does not have. In any run, whether a loader's fields or types change between batches or ranks, and whether
    a causal model gets labels of another length than its ids.

    ## Usual causes

    - A classification dataset feeds a language-model trainer: `(features, class)` pairs collate to a list.
    - Some records have other keys or types than the rest.

    ## How to fix it

    Use the dataset and collator that the training step was written for, and give every sample the same fields.

    ## What it leaves alone

    Labels that the step makes itself; preference and generation batches; unused loaders; a dict whose keys are data,
    such as one entry for each sample. An optional field that only some batches have is a note.
    """
    misuses = [finding for failure in fatal_failures(run) if (finding := _misuse(run, failure))]
    if misuses:
        misuses[0].ranks = sorted(rank for finding in misuses for rank in finding.ranks)
        yield misuses[0]
    for loader in used_loaders(run):
        if not misuses or loader.name != misuses[0].dataset:
            yield from _judge(run, loader)
