"""Faults of masks and scores in batches that no chat template or field name explains."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from ranktrace_analyzer.interpreting.late_answers import FEWEST_PROMPTS
from ranktrace_analyzer.rules.tokens.tied_scores import FEWEST_STEPS
from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.support.recorded import checked


def fit_summaries(prompt, lead=" ", late=0, count=FEWEST_PROMPTS):
    """Each prompt may name a thing, and each answer begins with another."""
    rows = []
    for i in range(count):
        thing, other = (b.answer(k).split()[1] for k in (i, i + 1))
        asked = b.gpt2_ids(prompt.format(question=b.question(i), thing=thing))[:-1]
        ids = asked + b.gpt2_ids(f"{lead}{other} {thing} and more")
        start = len(asked) + late
        rows.append({"input_ids": ids, "labels": [b.IGNORE] * start + ids[start:]})
    b.fit_gpt2(rows)


def test_a_mask_that_starts_one_token_into_the_answer(tmp_path):
    (finding,) = checked(tmp_path, lambda: fit_summaries("{question} Summary:", late=1)).faults
    assert (finding.rule, finding.samples) == ("mask-misaligned", list(range(FEWEST_PROMPTS)))
    assert "one token into the answer" in finding.message


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "{question} Summary:"},
        {"prompt": "{question} Write about {thing}"},
        {"prompt": "{question} Topic: {thing}", "lead": "\n"},
        {"prompt": "{question} Summary:", "late": 1, "count": FEWEST_PROMPTS - 1},
    ],
    ids=["right", "no separator", "trained separator", "too few"],
)
def test_prompts_that_may_end_where_they_should(tmp_path, options):
    assert not checked(tmp_path, lambda: fit_summaries(**options)).faults


class Ranker(torch.nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(vocab, 4), torch.nn.Linear(4, 1)

    def forward(self, tokens, last):
        states = self.embed(tokens).cumsum(1).tanh()
        return self.head(states[torch.arange(len(tokens)), last])


def fit_ranker(pooling, steps=FEWEST_STEPS, is_relative=False):
    eos = templates.pretrained(b.GPT2).eos_token_id

    def collate(indices):
        ids = [b.gpt2_ids(b.question(i)) + b.gpt2_ids(b.answer(i + side)) for side in (0, 1) for i in indices]
        return b.pad([{"input_ids": row} for row in ids], pad_id=eos)

    model = Ranker(eos + 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in b.loader(range(2 * steps), collate, batch_size=2):
        tokens = batch["input_ids"]
        last = (tokens == eos).int().argmax(1) if pooling == "first pad" else batch["attention_mask"].sum(1) - 1
        scores = model(tokens, last - 1)
        better, worse = (scores - scores.detach() if is_relative else scores).chunk(2)
        (-F.logsigmoid(better - worse).mean() / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def test_scores_that_see_only_the_prompt(tmp_path):
    (finding,) = checked(tmp_path, partial(fit_ranker, "first pad")).faults
    assert finding.rule == "identical-pair" and "score alike" in finding.message


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "mask"},
        {"pooling": "mask", "is_relative": True},
        {"pooling": "first pad", "steps": FEWEST_STEPS - 1},
    ],
    ids=["right", "equal to its reference", "too few"],
)
def test_scores_that_may_see_the_reply(tmp_path, options):
    assert not checked(tmp_path, partial(fit_ranker, **options)).faults


def test_labels_on_nothing_but_padding(tmp_path):
    def collate(rows):
        batch = b.pad(rows, width=20)
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"].bool(), b.IGNORE)}

    report = checked(tmp_path, lambda: b.fit(b.llama(), b.loader(b.documents(), collate)))
    (finding,) = report.faults
    assert finding.rule == "padding-trained" and "wrong way round" in finding.help
    assert "drop these samples" not in str(report)
