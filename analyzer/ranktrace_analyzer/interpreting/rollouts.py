"""Tells prompts from evaluation samples. Both reach a model without gradients, but prompts come back in training."""

import numpy as np

from ranktrace.format.events import Prompts
from ranktrace_analyzer.derived.loaders.epochs import training_loaders, used_loaders
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.derived.samples.restarts import only_begins
from ranktrace_analyzer.derived.tokens.strips import fetch_rows
from ranktrace_analyzer.reading.run import Run


def _token_rows(run: Run, each: Pass, batch: int) -> list[bytes]:
    rows = fetch_rows(run, each.rank, each.id, batch=batch)
    return [row.landmarks.tokens.astype(np.int32).tobytes() for row in rows if len(row.landmarks.tokens)]


def _is_trained_on(run: Run, each: Pass) -> bool:
    """Whether the first and the last batch that the job made itself each hold a row of this pass's first."""
    prompts = _token_rows(run, each, 0)
    for loader in training_loaders(run):
        trained = loader.epochs[0].passes.get(each.rank)
        if trained is None or trained.info.source != "model":
            continue
        ends = (_token_rows(run, trained, batch) for batch in (0, trained.batches - 1))
        if all(any(prompt in row for prompt in prompts for row in rows) for rows in ends):
            return True
    return False


def repeated_prompts_in(run: Run) -> list[Prompts]:
    """Only of loaders that never get past one batch, since a healthy run's bundle must not tell of its tokens."""
    found = []
    for loader in used_loaders(run):
        each = loader.first
        if loader.phase == "train" or each.rank != run.ranks[0]:
            continue
        if only_begins(run, loader) and _is_trained_on(run, each):
            found.append(Prompts(each.id))
            found[-1].time = each.info.time
    return found
