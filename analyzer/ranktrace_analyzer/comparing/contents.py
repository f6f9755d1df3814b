"""Whether a sample that both runs read was the same in both: its tokens, its mask, and the rest of it."""

import numpy as np

from ranktrace_analyzer.comparing.feed import Feed
from ranktrace_analyzer.comparing.joining import Join, first_mismatch
from ranktrace_analyzer.comparing.timeline import SIDES, Timeline
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.strips import excerpt, fetch_rows
from ranktrace_analyzer.findings.differences import Aspect, Compared
from ranktrace_analyzer.findings.evidence import Evidence
from ranktrace_analyzer.findings.wording import agree, count_of, name_samples

_ASPECTS: tuple[Aspect, ...] = ("tokens", "masks", "content")
_OTHER = {"tokens": "other tokens", "masks": "other labels, masks or pack boundaries", "content": "other content"}


def _rows_of(feed: Feed, delivery: int) -> list[Rows]:
    batch = feed.batches.row(int(feed.owner[delivery]), named=True)
    slot = int(feed.slot[delivery])
    return list(fetch_rows(feed.run, batch["rank"], batch["pass_id"], batch=batch["batch"], slot=slot))


def _witness(line: Timeline, aspect: Aspect, places: list[int], sample: int) -> list[Evidence]:
    """Both rows, around the first position at which they differ."""
    for both in zip(*map(_rows_of, line.feeds, places)):
        if not all(rows.has_tokens for rows in both):
            continue
        tokens = [rows.landmarks.tokens for rows in both]
        trained = [rows.is_trained(np.arange(len(own))) for rows, own in zip(both, tokens)]
        for rows, own in zip(both, trained):  # nothing predicts the first token that a causal model sees
            own[rows.segment_start] &= not rows.labelling.causal
        if (at := first_mismatch(*(tokens if aspect == "tokens" else trained))) is not None:
            what = f"sample {sample}" if sample >= 0 else "the sample"
            titles = [f"{side}: {what}, {count_of(len(own), 'token')}" for side, own in zip(SIDES, tokens)]
            strips = [
                excerpt(feed.run, rows, title, min(at, len(own)), min(at + 1, len(own)))
                for feed, rows, title, own in zip(line.feeds, both, titles, tokens)
            ]
            for strip, own in zip(strips, tokens):
                strip.caption = f"position {at}" if at < len(own) else "it has ended there"
            return list(strips)
    return []


def _prints(feed: Feed, aspect: Aspect) -> np.ndarray | None:
    return feed.content if aspect == "content" else feed.prints.get(aspect)


def _by_sample(line: Timeline, join: Join, aspects: tuple[Aspect, ...], words: dict[str, str], found: Compared) -> None:
    in_a, in_b = join.pairs
    explained = np.zeros(len(in_a), bool)  # other tokens move a mask, and either is other content
    for aspect in aspects:
        a, b = (_prints(feed, aspect) for feed in line.feeds)
        if a is None or b is None:
            continue
        a, b = a[in_a], b[in_b]
        known = (a != 0) & (b != 0)
        unequal = known & (a != b)
        del a, b
        fresh = np.flatnonzero(unequal & ~explained)
        explained |= unequal
        total = len(join.distinct(join.keys[0][in_a[known]]))
        if not known.all() and not any(feed.has_loose_rows for feed in line.feeds):
            unknown = count_of(int((~known).sum()), "delivery", "deliveries")
            found.not_compared.append(f"{line.name}: the {words[aspect]} of {unknown}, which a trace does not hold")
        if total and not unequal.any():
            found.same.append(f"{line.name}: the {words[aspect]} of {count_of(total, 'sample')}")
        if not len(fresh):
            continue
        ticks = np.minimum(*(line.of_deliveries(side)[own[fresh]] for side, own in enumerate(join.pairs)))
        places = [int(own[fresh[ticks.argmin()]]) for own in join.pairs]
        samples = join.distinct(join.keys[0][in_a[fresh]])
        message = f"{len(samples):,} of {count_of(total, f'{line.name} sample')} {agree(len(samples), 'has', 'have')}"
        evidence = [] if aspect == "content" else _witness(line, aspect, places, join.samples[join.keys[0][places[0]]])
        notes = [name_samples(np.sort(samples))] if samples.min() >= 0 else []
        if aspect == "content":
            notes.append("the dataset holds something else at these indices, or augments them differently")
        message = f"{message} {_OTHER[aspect]}"
        found.differences.append(
            line.difference(aspect, message, int(ticks.min()), evidence=evidence, notes=notes).about(samples)
        )


def _by_tick(line: Timeline, words: dict[str, str], found: Compared) -> None:
    """Rows that belong to no known sample are pooled: by step, or else over a whole pass."""
    size = max(int(ticks.max()) for ticks in line.ticks) + 1
    for aspect in _ASPECTS[:2]:
        sums = [np.zeros(size, np.uint32), np.zeros(size, np.uint32)]
        for feed, ticks, total in zip(line.feeds, line.ticks, sums):
            pools = ticks if feed.trains else np.full(len(ticks), ticks.min())
            np.add.at(total, pools, feed.batches[aspect].to_numpy())
        if (tick := first_mismatch(*sums)) is not None:
            what = line.label(tick) if line.feeds[0].trains else "the evaluation"
            found.differences.append(line.difference(aspect, f"the rows of {what} have {_OTHER[aspect]}", tick))
            return
        found.same.append(f"{line.name}: the {words[aspect]} of all rows")


def compare_contents(line: Timeline, join: Join | None, by_digest: bool, found: Compared) -> None:
    tokens = "tokens" if by_digest else "lengths and special tokens"
    words = {"tokens": tokens, "masks": "labels and masks", "content": "content"}
    is_alike = not any(each.dataset == line.name and each.aspect != "structure" for each in found.differences)
    is_loose = join is None or any(feed.has_loose_rows for feed in line.feeds)
    if join:
        by_content = by_digest and all(feed.ids is not None for feed in line.feeds)  # else content is the id
        _by_sample(line, join, _ASPECTS if by_content else _ASPECTS[:2], words, found)
    if is_loose and all(feed.prints for feed in line.feeds):
        if is_alike and len(line.feeds[0].owner) == len(line.feeds[1].owner):
            _by_tick(line, words, found)
        else:
            found.not_compared.append(f"{line.name}: token rows that belong to no known sample, as the samples differ")
