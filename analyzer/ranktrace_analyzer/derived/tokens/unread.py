"""Tokens that a model was fed and the trace does not hold."""

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.structures import Use, structures_of
from ranktrace_analyzer.derived.tokens.consumers import consumer_of
from ranktrace_analyzer.findings.outcomes import Skipped
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run, derived


def _holds_ids(use: Use) -> bool:
    """Whether its first array is of integers, as tokens are that have a third dimension or were too many to copy."""
    arrays = [(path, dtype) for path, dtype, dimensions in use.structure.fields if dimensions > 1]
    return any(dtype in ("int64", "int32") and all(use.shapes.get(path, ())) for path, dtype in arrays[:1])


def _holds_only_texts(use: Use) -> bool:
    """Whether it has strings or lists and no array, so that the step itself must make the tokens."""
    fields = use.structure.fields
    return any(dtype in ("str", "list") for _, dtype, _ in fields) and all(dimensions < 2 for *_, dimensions in fields)


@derived
def unread_tokens(run: Run, loader: Loader) -> Skipped | None:
    consumer = consumer_of(run, loader)
    uses = [use for use in structures_of(run, loader) if not use.structure.streams]
    if consumer.embeddings and (count := sum(use.count for use in uses if _holds_ids(use))):
        reason = f"the tokens of {count_of(count, 'batch')} of the {loader.name} loader were not read"
        return Skipped(f"{reason}: they have a third dimension, or were too many to copy", loader.name)
    if consumer.embeds and any(map(_holds_only_texts, uses)):
        reason = f"the {loader.name} loader delivers text or lists, and the tokens that the step makes were not read"
        return Skipped(reason, loader.name, "if it can, let the dataset or the collator make them")
    return None
