"""Utterances with fewer frames than CTC needs."""

import random
from functools import partial

import pytest
import torch

from ranktrace.encode.alignment import Alignment, encode_alignments
from ranktrace.tensors.snapshot import take
from tests.support.recorded import faults, record
from tests.support.speech import transcribe
from tests.support.truth import assert_bundle_agrees


@pytest.mark.parametrize("flat", [False, True])
def test_an_infinite_loss_names_the_utterance_and_its_lengths(flat, tmp_path):
    trace = record(tmp_path, partial(transcribe, [17], flat=flat))
    finding = faults(trace)["non-finite"]
    assert (finding.severity, finding.samples) == ("error", [17])
    assert "3 frames" in finding.message and "needs 4" in finding.message and "subsampl" in finding.help
    assert_bundle_agrees(trace, trace.check(), tmp_path / "bug.zip")


def test_many_zeroed_utterances_are_named_and_the_run_is_unchanged(tmp_path):
    job, models = partial(transcribe, range(10, 20), zero_infinity=True), []
    trace = record(tmp_path, lambda: models.append(job()))
    assert {rule: each.samples for rule, each in faults(trace).items()} == {"non-finite": list(range(10, 20))}
    assert torch.equal(models[0].weight, job().weight)
    assert_bundle_agrees(trace, trace.check(), tmp_path / "bug.zip")


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_utterances_that_just_fit_are_healthy(reduction, tmp_path):
    assert not faults(record(tmp_path, partial(transcribe, range(20), phones=(1, 2, 1), reduction=reduction)))


def test_a_row_is_short_just_when_torch_finds_its_loss_infinite():
    chance = random.Random(0)
    for _ in range(200):
        frames, phones = chance.randint(1, 8), torch.tensor([chance.choices([1, 2], k=chance.randint(1, 6))])
        lengths = [phones.shape[1]]
        loss = torch.nn.functional.ctc_loss(torch.zeros(frames, 1, 3), phones, [frames], lengths)
        assert bool(list(encode_alignments([Alignment((0, 0), [frames], lengths, take(phones), 0)]))) == loss.isinf()
