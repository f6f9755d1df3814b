"""A change of any role to any other is found, at any turn, and only in the samples that have it."""

import itertools
import random

import pytest

from ranktrace_analyzer.findings.roles import ASSISTANT, SYSTEM, TOOL, USER
from ranktrace_analyzer.rules.chat.role_overwritten import find_change
from tests.jobs.tokens import builders as b
from tests.support.recorded import faults, reason, record

ROLES = ("system", "user", "assistant")
EDITED = (2, 5)


def conversation(i, exchanges):
    return [
        b.say("system", "Be brief."),
        *(b.say(("user", "assistant")[k % 2], f"{i} {k}") for k in range(2 * exchanges)),
    ]


def edited_after_reading(at, role, exchanges=2):
    def prepare(record):
        number, messages = record
        row = b.whole_chat("chatml", messages)
        if number in EDITED:
            messages[at]["role"] = role
        return row

    records = [(i, conversation(i, exchanges)) for i in b.ALL]
    return lambda: b.fit_chat("chatml", b.Samples(records, prepare), epochs=2)


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(ROLES, 2)))
def test_any_role_to_any_other_between_epochs(before, after, tmp_path):
    found = faults(record(tmp_path, edited_after_reading(ROLES.index(before), after)))["role-overwritten"]
    assert found.samples == list(EDITED)
    assert f"{before} became {after}" in found.evidence[0].caption


@pytest.mark.parametrize("at", [21, 22, 44])
def test_a_late_turn(at, tmp_path):
    trace = record(tmp_path, edited_after_reading(at, "system", exchanges=22))
    assert faults(trace)["role-overwritten"].samples == list(EDITED)


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(ROLES, 2)))
def test_any_role_to_any_other_between_the_record_and_its_tokens(before, after, tmp_path):
    def prepare(i):
        messages, rendered = conversation(i, 2), conversation(i, 2)
        if i in EDITED:
            rendered[ROLES.index(before)]["role"] = after
        return b.whole_chat("chatml", rendered) | {"messages": messages}

    trace = record(tmp_path, lambda: b.fit_chat("chatml", b.Samples(b.ALL, prepare)))
    assert faults(trace)["role-overwritten"].samples == list(EDITED)


def test_passes_only_with_something_to_compare(tmp_path):
    twice = record(tmp_path / "twice", lambda: b.fit_chat("chatml", b.sft_rows("chatml"), epochs=2))
    once = record(tmp_path / "once", lambda: b.fit_chat("chatml", b.sft_rows("chatml")))
    assert reason(twice, "role-overwritten").startswith("passed: no role differs from the sample's last visit in 8 ")
    assert reason(once, "role-overwritten").startswith("skipped: the train loader shows no whole conversation twice")


@pytest.mark.parametrize("seed", range(5))
def test_one_changed_turn_is_always_found_and_a_cut_never_is(seed):
    rng = random.Random(seed)
    for _ in range(200):
        roles = [SYSTEM] * rng.randrange(2) + [USER, ASSISTANT] * rng.randint(1, 30)
        at, changed = rng.randrange(len(roles)), roles.copy()
        changed[at] = rng.choice([role for role in (SYSTEM, USER, ASSISTANT, TOOL) if role != roles[at]])
        assert find_change(bytes(roles), bytes(changed)).at == at
        assert find_change(bytes(roles), bytes(roles[: at + 1])) is None
        assert find_change(bytes(roles), bytes(roles[at:])) is None
