"""Loaders that are started again for every batch."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ranktrace_analyzer.derived.samples.restarts import FEWEST_STARTS
from tests.jobs.tokens import builders as b
from tests.support.recorded import checked


def points(seed=0):
    return TensorDataset(torch.randn(40, 4, generator=torch.Generator().manual_seed(seed)))


def regress(batches):
    b.fit(torch.nn.Linear(4, 1), batches, lambda model, batch: model(batch[0]).square().mean())


def first_batches(loader, steps=6):
    return (next(iter(loader)) for _ in range(steps))


@pytest.mark.parametrize("has_epoch", [False, True])
def test_the_first_batch_at_every_step(tmp_path, has_epoch):
    data = points()
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0) if has_epoch else None)
    (finding,) = checked(tmp_path, lambda: regress(first_batches(loader, FEWEST_STARTS))).faults
    assert (finding.rule, finding.count) == ("dropped-samples", 36)
    assert "always gave the same 4 of 40 samples" in finding.message
    assert ("set_epoch" in finding.help) == has_epoch


def test_a_few_trial_steps(tmp_path):
    assert not checked(tmp_path, lambda: regress(first_batches(DataLoader(points(), 4), FEWEST_STARTS - 1))).faults


def test_a_first_batch_that_is_drawn_afresh(tmp_path):
    assert not checked(tmp_path, lambda: regress(first_batches(DataLoader(points(), 4, shuffle=True)))).faults


def test_a_buffer_that_is_refilled(tmp_path):
    data = points()
    loader = DataLoader(data, 4)

    def batches():
        for seed in range(6):
            data.tensors = points(seed).tensors
            yield next(iter(loader))

    assert "dropped-samples" not in {finding.rule for finding in checked(tmp_path, lambda: regress(batches())).faults}


def test_a_trainer_that_is_told_to_overfit(tmp_path):
    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=6, overfit_batches=1, **quiet)
    assert not checked(tmp_path, lambda: trainer.fit(Regression(), DataLoader(points(), 4))).faults


def sample_then_learn(trains_on_prompts):
    loader = DataLoader([torch.tensor(b.document(i, 6)) for i in range(40)], 4)
    model = b.TinyLM()

    def batches():
        for prompts in first_batches(loader, 8):
            with torch.no_grad():
                continued = torch.cat([prompts, model(prompts).argmax(-1)], 1)
            yield continued if trains_on_prompts else torch.randint(10, b.VOCAB, (4, 12))

    # Rollouts are gathered for two batches, and then learnt from.
    rounds = (list(pair) for pair in zip(*[batches()] * 2))
    b.fit(model, (rows for pair in rounds for rows in pair), lambda model, rows: b.loss_on_next(model(rows), rows))


def test_the_same_prompts_in_every_rollout(tmp_path):
    findings = {finding.rule: finding for finding in checked(tmp_path, lambda: sample_then_learn(True)).faults}
    assert "they are prompts" in findings["dropped-samples"].notes[0]


def test_fixed_prompts_that_only_show_progress(tmp_path):
    assert not checked(tmp_path, lambda: sample_then_learn(False)).faults


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
def test_epochs_over_several_datasets_are_not_called_all_the_data(tmp_path, seeds):
    shards = {seed: points(seed) for seed in seeds}
    report = checked(tmp_path, lambda: regress(batch for seed in seeds for batch in DataLoader(shards[seed], 8)))
    assert ("over 2 datasets" in str(report)) == (len(shards) == 2)
