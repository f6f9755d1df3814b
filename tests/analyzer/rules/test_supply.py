"""Mixtures, waits, steps and shuffles, on one rank."""

import random

import datasets
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from ranktrace_analyzer.showing.overview import overview
from tests.support.recorded import bundled, faults, reason, record


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def fit(loader, step=lambda optimizer, model: optimizer.step()):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in loader:
        model(batch["x"] if isinstance(batch, dict) else batch[0]).sum().backward()
        step(optimizer, model)


def two_sources(replacement):
    data = ConcatDataset([TensorDataset(torch.randn(size, 4, generator=seeded(size))) for size in (180, 20)])
    weights = [1 / 180] * 180 + [1 / 20] * 20
    fit(DataLoader(data, 20, sampler=WeightedRandomSampler(weights, 200, replacement, seeded())))


def interleaved(edit=lambda mixed: mixed, **options):
    tables = [{"x": torch.randn(size, 4, generator=seeded(size)).tolist(), "n": range(size)} for size in (200, 100)]
    mixed = datasets.interleave_datasets(list(map(datasets.Dataset.from_dict, tables)), seed=0, **options)
    fit(DataLoader(edit(mixed).with_format("torch"), 20))


def test_weights_that_are_followed(tmp_path):
    trace = record(tmp_path, lambda: two_sources(True))
    assert reason(trace, "mixture-shares").startswith("passed")
    facts = dict(fact for section in overview(trace.run).values() for fact in section)
    assert facts["source 2 (TensorDataset)"].endswith("of deliveries, stated weight 50%")
    assert facts["waited for data"].startswith("rank 0 ")


def test_an_epoch_with_no_weights_counts_in_the_total(tmp_path):
    def job():
        data = ConcatDataset([TensorDataset(torch.randn(100, 4, generator=seeded(seed))) for seed in (1, 2)])
        for sampler in (WeightedRandomSampler([1] * 200, 200, generator=seeded()), None):
            fit(DataLoader(data, 20, sampler=sampler))

    (result,) = record(tmp_path, job).check(select="mixture-shares").rules
    assert [(each.checked, each.of, each.basis) for each in result.coverage] == [(200, 400, "sampled")]
    assert "200 of 400 deliveries" in result.reason


def test_weights_with_no_replacement(tmp_path):
    trace = record(tmp_path, lambda: two_sources(False))
    for each in (trace, bundled(trace)):
        finding = faults(each)["mixture-shares"]
        assert "makes up 90% of 200 deliveries" in finding.message and "replacement=True" in finding.help


def test_interleaved_tables_keep_their_weights_through_a_map(tmp_path):
    trace = record(tmp_path, lambda: interleaved(lambda mixed: mixed.map(dict), probabilities=[0.7, 0.3]))
    assert reason(trace, "mixture-shares").startswith("passed") and not trace.check().findings


def test_a_filter_after_the_mixing(tmp_path):
    def only_the_first(mixed):
        return mixed.filter(lambda row: row["n"] >= 100)

    trace = record(tmp_path, lambda: interleaved(only_the_first, probabilities=[0.7, 0.3]))
    assert "stated weight" in faults(trace)["mixture-shares"].message


def test_a_source_that_is_repeated_until_the_others_run_out(tmp_path):
    (note,) = record(tmp_path, lambda: interleaved(stopping_strategy="all_exhausted")).check().findings
    assert (note.rule, note.severity, note.count) == ("mixture-shares", "note", 100)


def test_each_sources_share_of_tokens(tmp_path):
    def job():
        rows = [
            [{"input_ids": torch.randint(1, 50, (width,), generator=seeded(at))} for at in range(8)]
            for width in (5, 15)
        ]
        model = torch.nn.Embedding(50, 2)
        for batch in DataLoader(ConcatDataset(rows), 8):
            model(batch["input_ids"]).sum().backward()

    facts = dict(fact for section in overview(record(tmp_path, job).run).values() for fact in section)
    assert facts["source 2 (list)"] == "50% of deliveries, 75% of tokens"


def points():
    return DataLoader(TensorDataset(torch.randn(32, 4, generator=seeded())), 4)


def test_an_optimizer_that_never_steps(tmp_path):
    trace = record(tmp_path, lambda: fit(points(), lambda optimizer, model: None))
    for each in (trace, bundled(trace)):
        assert "8 backward passes and no optimizer step" in faults(each)["dropped-samples"].message


def test_an_optimizer_that_never_steps_on_weights_that_cannot_be_read(tmp_path):
    def job(steps):
        model = torch.nn.Linear(4, 2, bias=False)
        model.weight = torch.nn.Parameter(torch.ones(4, 2).T)  # as unreadable as a shard that was freed
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for (batch,) in points():
            model(batch).sum().backward()
            if steps:
                optimizer.step()

    trace = record(tmp_path / "never", lambda: job(steps=False))
    for each in (trace, bundled(trace)):
        said = reason(each, "dropped-samples")
        assert said.startswith("skipped") and "no optimizer step followed" in said
    assert reason(record(tmp_path / "always", lambda: job(steps=True)), "dropped-samples").startswith("passed")


@pytest.mark.parametrize("rate, status", [(0.01, "passed"), (0, "skipped")])
def test_a_job_with_no_optimizer(rate, status, tmp_path):
    def job():
        model = torch.nn.Linear(4, 2)
        for (batch,) in points():
            model(batch).sum().backward()
            model.weight.data -= rate * model.weight.grad

    assert reason(record(tmp_path, job), "dropped-samples").startswith(status)


def test_weights_that_are_moved_by_hand(tmp_path):
    def by_hand(optimizer, model):
        model.weight.data -= 0.01 * model.weight.grad

    assert not faults(record(tmp_path, lambda: fit(points(), by_hand)))


def test_an_optimizer_that_steps_once_for_each_group_of_weights(tmp_path):
    trace = record(tmp_path, lambda: fit(points(), lambda optimizer, model: [optimizer.step() for _ in range(2)]))
    assert trace.table("batches").collect()["step"].to_list() == list(range(1, 9))


def test_each_backward_pass_finds_its_batch_among_those_in_flight(tmp_path):
    losses = []

    def one_forward_one_backward():
        model, waiting = torch.nn.Linear(4, 1), []
        for batch in [*points(), None, None]:
            waiting += [model(batch[0])] if batch else []
            if len(waiting) > 2 or not batch:
                loss = F.mse_loss(waiting.pop(0), torch.zeros(4, 1))
                loss.backward()
                losses.append(loss.item())

    recorded = record(tmp_path, one_forward_one_backward).table("losses").filter(pl.col("kind") == "loss").collect()
    assert recorded.sort("batch").select("batch", "value").rows() == list(enumerate(losses))


class Documents(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(32), 32)
        return ((torch.tensor([number, 1.0, 2.0, 3.0]),) for number in order)


@pytest.mark.parametrize("persistent", [False, True])
def test_an_epoch_that_persistent_workers_never_hear_of(tmp_path, persistent):
    def epochs(loader):
        for epoch in range(2):
            loader.dataset.epoch = epoch
            yield from loader

    loader = DataLoader(Documents(), 4, num_workers=1, persistent_workers=persistent, multiprocessing_context="fork")
    found = faults(record(tmp_path, lambda: fit(epochs(loader))))
    assert list(found) == ["frozen-shuffle"] * persistent
    assert not persistent or "persistent workers keep the copy" in found["frozen-shuffle"].notes[0]


def towers(names, answers):
    questions = torch.randint(1, 50, (16, 6), generator=seeded())
    texts = dict(zip(names, (questions, answers(questions))))
    ones = torch.ones(6, dtype=torch.long)
    rows = [
        {
            f"{name}_{field}": value
            for name in names
            for field, value in (("input_ids", texts[name][at]), ("attention_mask", ones))
        }
        for at in range(16)
    ]
    model = torch.nn.EmbeddingBag(50, 4)
    for batch in DataLoader(rows, 4):
        first, second = (model(batch[f"{name}_input_ids"]) for name in names)
        F.cross_entropy(first @ second.T, torch.arange(4)).backward()


@pytest.mark.parametrize(
    "names, answers, found",
    [
        (("query", "pos"), lambda questions: questions.flip(1), []),
        (("query", "pos"), lambda questions: questions, [("identical-pair", "warning")]),
        (("view1", "view2"), lambda questions: questions, [("identical-pair", "note")]),
        (("query", "pos"), lambda questions: questions[:2].flip(1).repeat(8, 1), [("contrastive-targets", "note")]),
    ],
)
def test_two_texts_that_are_encoded_apart(tmp_path, names, answers, found):
    report = record(tmp_path, lambda: towers(names, answers)).check()
    assert [(each.rule, each.severity) for each in report.findings] == found
