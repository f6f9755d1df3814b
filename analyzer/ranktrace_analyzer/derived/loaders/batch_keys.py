"""Tells the keys of a batch that name its fields from those that are data, as in a dict of scans by patient.

A field's name comes again in batch after batch, is spelt out in the job's code, or is made of words that
every library uses.
"""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from ranktrace.format.events import Structure
from ranktrace_analyzer.reading.run import Run, derived

_USUAL_WORD = re.compile(
    r"(input|output|label|target|tgt|src|source|token|id|u?uid|idx|mask|attention|attn|position|pos|type|segment|seq"
    r"|sequence|length|len|weight|loss|pixel|value|image|img|audio|video|feature|text|prompt|completion|response"
    r"|message|chosen|rejected|decoder|encoder|shift|assistant|special|pad|padding|grid|thw|size|cu|seqlen|max|key|name"
    r"|file|filename|path|sample|example|batch|data|meta|train|eval|test|val|all|arr|true|hat|gold|pred|prediction|logit"
    r"|prob|score|result|embedding|record|conversation|chat|[xyqk])s?"
    r"|index|indices|class|classes|losses|boxes|probabilities"
    r"|field\d+",  # as a bundle calls a field whose name it hides
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W_]+")
_STAND_IN = re.compile(r"entry\d+")  # and a key that is data


class Step(NamedTuple):
    """One key on the way to a field."""

    container: str  # its path
    key: str
    is_code: bool  # a place in a sequence, or a name in a class


def is_usual_word(word: str) -> bool:
    return bool(_USUAL_WORD.fullmatch(word))


def is_usual_name(name: str) -> bool:
    return name.isidentifier() and all(map(is_usual_word, _WORD.findall(name)))


def steps_to(structure: Structure, path: str) -> list[Step]:
    """A key may hold dots of its own, so only the containers tell where each ends."""
    containers, steps, container = structure.containers, [], ""
    ends = [at for at, letter in enumerate(path) if letter == "." and at and path[:at] in containers]
    for end in [*ends, len(path)] if path else ():
        key = path[len(container) + bool(container) : end]
        steps.append(Step(container, key, containers.get(container) in ("list", "tuple", "namedtuple")))
        container = path[:end]
    return steps


def paths_of(structure: Structure) -> list[str]:
    return [*(path for path, _, _ in structure.fields), *structure.containers]


def _unusual_keys(structure: Structure) -> set[str]:
    steps = (step for path in paths_of(structure) for step in steps_to(structure, path))
    return {step.key for step in steps if not step.is_code and not is_usual_name(step.key)}


@derived
def recurring_keys(run: Run) -> set[str]:
    """The unusual keys that are in most batches of some pass, and in more than one."""
    unusual = {(event.rank, event.id): _unusual_keys(event) for event in run.all(Structure)}
    if not any(unusual.values()):
        return set()
    totals: Counter[tuple[int, int]] = Counter()
    holding: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    counts = run.collect(lambda batches: batches.group_by(batches.columns).len(), "batches", "pass_id", "structure")
    for rank, pass_id, structure, count in counts.iter_rows():
        totals[rank, pass_id] += count
        holding[rank, pass_id].update(dict.fromkeys(unusual.get((rank, structure), ()), count))
    return {
        key
        for place, own in holding.items()
        for key, count in own.items()
        if count > 1 and 2 * count > totals[place] and not _STAND_IN.fullmatch(key)
    }


@derived
def keys_in_code(run: Run) -> set[str]:
    return {key for structure in run.all(Structure) for key in structure.in_code}


def is_data(run: Run, step: Step) -> bool:
    if step.is_code or is_usual_name(step.key):
        return False
    return step.key not in recurring_keys(run) and step.key not in keys_in_code(run)


def data_paths(run: Run, structure: Structure) -> set[str]:
    """Those that lead through a key that is data."""
    return {path for path in paths_of(structure) if any(is_data(run, step) for step in steps_to(structure, path))}
