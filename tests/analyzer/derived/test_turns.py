"""The turns and trained spans that are derived from a trace equal the known ones."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
from torch.utils.data import DataLoader

from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.findings.roles import ROLE_NAMES
from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.jobs.tokens.builders import say
from tests.jobs.tokens.templates import FAMILIES, IGNORE, TOOL_FAMILIES
from tests.support.recorded import bundled, record, rows_in_order

# Among them are the names of roles, which mean nothing outside a header.
WORDS = ["user", "assistant", "system", "model", "INST", "tea", "42", "naïve", "猫", "(so)", "human:"]


def deliver(family, samples, collate, batch_size):
    templates.encode(family, b.chat(0))  # a job shows its tokenizer by using it
    for _ in DataLoader(samples, batch_size, collate_fn=collate):
        pass


def known_turns(family, encoded):
    """Role, start and end of content, and terminator. Qwen's neighbouring tool results share a turn."""
    turns = encoded.turns
    return [
        (turn.role, turn.start, turn.end, turn.terminator)
        for turn, before in zip(turns, [None, *turns])
        if not (family == "qwen" and before and turn.role == before.role == "tool")
    ]


def assert_same(family, encoded, rows, segment=0, length=None):
    """Compare one segment of a row with the first `length` tokens of a conversation."""
    length, start, turns = length or len(encoded.ids), rows.segment_start[segment], Turns(rows)
    own = np.flatnonzero(turns.segment == segment)
    assert rows.segment_end[segment] - start == length
    trained = [at for at in range(1, length) if encoded.labels[at] != IGNORE]
    assert (np.flatnonzero(rows.is_trained(start + np.arange(1, length))) + 1).tolist() == trained
    assert rows.segment_targets[segment] == len(trained)

    known = [turn for turn in known_turns(family, encoded) if turn[1] < length]
    assert [ROLE_NAMES[role] for role in turns.role[own]][: len(known)] == [turn[0] for turn in known]
    assert len(own) <= len(known) + (length < len(encoded.ids))  # a cut may leave a header and its newline
    text = templates.tokenizer_for(family).decode
    for at, (role, first, end, terminator) in zip(own, known):
        body, derived_end = turns.body[at] - start, turns.end[at] - start
        assert body == first
        if role == "tool":  # closing tags may count as content
            assert derived_end >= min(end, length)
        elif end + 8 < length or length == len(encoded.ids):  # else a piece of the next header may be left over
            assert derived_end >= end and not text(encoded.ids[end:derived_end]).strip()
        if role == "assistant":
            is_closed = terminator is not None and terminator < length
            assert (turns.closed[at], derived_end if is_closed else None) == (
                is_closed,
                terminator if is_closed else None,
            )


def as_row(encoded, length=None):
    return b.cut({"input_ids": encoded.ids, "labels": encoded.labels}, end=length)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, tmp_path):
    chats = [b.chat(0), b.chat(1, 3), b.chat(2, 2, system=True)]
    chats += [b.tool_chat(3), b.tool_chat(4, calls=2)] * (family in TOOL_FAMILIES)
    chats += [[say("user", "Why?"), say("assistant", "So.", reasoning_content="Let me see.")]] * (family == "qwen")
    encoded = [templates.encode(family, chat) for chat in chats]
    trace = record(tmp_path, partial(deliver, family, [as_row(each) for each in encoded], b.padder(family), 2))
    for source in (trace, bundled(trace)):
        for each, rows in zip(encoded, rows_in_order(source), strict=True):
            assert_same(family, each, rows)


def random_chat(rng, family):
    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 9))) + "."

    chat = [say("system", text())] * rng.randrange(2)
    for _ in range(rng.randint(1, 3)):
        chat.append(say("user", text()))
        if family in TOOL_FAMILIES and rng.random() < 0.3:
            chat += b.tool_chat(rng.randrange(9), calls=rng.randint(1, 2))[1:-1]
        chat.append(say("assistant", text()))
    return chat


@pytest.mark.parametrize("seed", range(45))
def test_random_conversations_padding_truncation_and_packing(seed, tmp_path):
    rng, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    encoded = [templates.encode(family, random_chat(rng, family)) for _ in range(12)]
    lengths = [rng.choice([len(each.ids), rng.randint(2, len(each.ids))]) for each in encoded]
    samples = [as_row(each, length) for each, length in zip(encoded, lengths)]
    layout = ("right", "left", "position_ids", "segment_ids", "cu_seqlens")[seed % 5]
    if layout in ("right", "left"):
        collate = b.padder(family, side=layout)
    elif rng.random() < 0.5:  # the collator packs
        collate = partial(b.flatten, marks=(layout,))
    else:  # the dataset does
        samples = [b.flatten(samples[at : at + 3], marks=(layout,)) for at in range(0, 12, 3)]
        collate = None
    size = rng.randint(1, 4) if collate else None
    trace = record(tmp_path, partial(deliver, family, samples, collate, size))

    for source in (trace, bundled(trace)):
        segments = [zip(itertools.repeat(rows), range(len(rows.segment_start))) for rows in rows_in_order(source)]
        for each, length, (rows, segment) in zip(encoded, lengths, itertools.chain(*segments), strict=True):
            assert_same(family, each, rows, segment, length)
