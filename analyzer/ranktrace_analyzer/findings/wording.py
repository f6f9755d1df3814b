"""Numbers and lists as a person would write them."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

_MOST_LISTED = 4096

# Control characters, and those that reorder or hide the text around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")


def printable(text: str) -> str:
    """Recorded text on one line, with nothing that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def count_of(number: int, noun: str, plural: str | None = None) -> str:
    """`1 sample`, `1,200 samples`, `2 batches`."""
    many = plural or noun + ("es" if noun.endswith(("tch", "ss")) else "s")
    return f"{number:,} {noun if number == 1 else many}"


def agree(number: int, singular: str, plural: str) -> str:
    return singular if number == 1 else plural


def join_words(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def list_numbers(numbers: Iterable[int], most: int = 8) -> str:
    """`0, 4 and 14-19`, with at most `most` entries."""
    ordered = sorted(set(numbers))
    words: list[str] = []
    for _, group in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in group]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
        if len(words) > most:
            return f"{', '.join(words[:most])}, ..."
    return join_words(words)


def name_numbers(noun: str, numbers: Iterable[int], most: int = 8) -> str:
    """`sample 4`, `samples 0, 4 and 14-19`."""
    distinct = set(numbers)
    return f"{count_of(len(distinct), noun).partition(' ')[2]} {list_numbers(distinct, most)}"


def name_ranks(ranks: Iterable[int]) -> str:
    return name_numbers("rank", ranks)


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}%".replace(".0%", "%") if whole else "0%"


def name_samples(samples: Any) -> str:
    """`samples 0, 4 and 8`, or `3 samples` where they have no indices. They are distinct, and in ascending order."""
    if samples[0] < 0:
        return count_of(len(samples), "sample")
    listed = list_numbers(map(int, samples[:_MOST_LISTED]))
    more = ", ..." if len(samples) > _MOST_LISTED and not listed.endswith("...") else ""
    return f"{agree(len(samples), 'sample', 'samples')} {listed}{more}"


def letter(number: int) -> str:
    """Stands for a sample that has no index: `a` to `z`, then `a1`."""
    return chr(ord("a") + number % 26) + ("" if number < 26 else str(number // 26))


def all_of(total: int, noun: str, singular: str, plural: str) -> str:
    """`all 20 samples have`, or `the one sample has`."""
    return f"the one {noun} {singular}" if total == 1 else f"all {count_of(total, noun)} {plural}"


def some_of(part: int, whole: str, total: int) -> str:
    """`all 20 samples`, or `18 of 20 samples`, where `whole` is `20 samples`."""
    if part == total:
        return f"all {whole}" if total > 1 else whole
    return f"{part:,} of {whole}"
