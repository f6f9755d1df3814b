"""Metrics that keep earlier passes, by mistake and on purpose."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MaxMetric, MeanAbsoluteError, MeanMetric, MeanSquaredError, MetricCollection, PearsonCorrCoef
from torchmetrics.wrappers import Running

from tests.jobs.tokens.builders import fit
from tests.support.recorded import faults, reason, record
from tests.support.truth import assert_bundle_agrees


def houses(count):
    return DataLoader(TensorDataset(torch.randn(count, 3), torch.randn(count, 1)), 4)


def update(metric, predicted, prices):
    metric.update(predicted, prices)


def call(metric, predicted, prices):
    metric(predicted.flatten(), prices.flatten())


def regress(metric, feed=update, resets=False, in_training=False, folds=False, trains=True, after=lambda: None):
    model, train, test = nn.Linear(3, 1), houses(16), houses(12)

    def step(model, batch):
        predicted = model(batch[0])
        if in_training:
            feed(metric, predicted.detach(), batch[1])
        return nn.functional.mse_loss(predicted, batch[1])

    for epoch in range(2):
        if folds:
            model, test = nn.Linear(3, 1), houses(12)
        if trains or not epoch:
            fit(model, train, step)
        with torch.no_grad():
            for rooms, prices in test:
                feed(metric, model.eval()(rooms), prices)
        metric.compute()
        after()
        if resets:
            metric.reset()


def with_best():
    best, error = MaxMetric(), MeanSquaredError()
    regress(error, resets=True, after=lambda: (best.update(error.compute()), best.compute()))


def grouped():
    return MetricCollection({"mse": MeanSquaredError(), "rmse": MeanSquaredError(squared=False)})


class OwnReset(MeanAbsoluteError):
    def reset(self):
        self.sum_abs_error.zero_()
        self.total.zero_()


FORMS = {
    "updated": lambda **options: regress(MeanAbsoluteError(), **options),
    "called": lambda **options: regress(MeanAbsoluteError(), call, **options),
    "called, which updates twice": lambda **options: regress(PearsonCorrCoef(), call, **options),
    "a collection": lambda **options: regress(grouped(), **options),
    "one number a batch": lambda **options: regress(MeanMetric(), lambda own, y, _: own.update(y.mean()), **options),
}
LOOK_ALIKES = {
    "pooled folds": lambda: regress(MeanAbsoluteError(), folds=True),
    "two passes over the same weights": lambda: regress(MeanAbsoluteError(), trains=False),
    "a best value": with_best,
    "a running window": lambda: regress(Running(MeanAbsoluteError(), window=2)),
    "a reset of its own": lambda: regress(OwnReset(), resets=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_metric_must_be_reset(form, tmp_path):
    found = faults(record(tmp_path / "kept", FORMS[form]))
    assert list(found) == ["stale-metric"] and "pass 2 also counts pass 1" in found["stale-metric"].message
    assert reason(record(tmp_path / "reset", lambda: FORMS[form](resets=True)), "stale-metric").startswith("passed")


def test_a_metric_that_training_also_updates_is_named(tmp_path):
    trace = record(tmp_path, lambda: regress(MeanAbsoluteError(), resets=True, in_training=True))
    assert "epoch 1 of the train loader" in faults(trace)["stale-metric"].message
    assert_bundle_agrees(trace, trace.check(), tmp_path / "bug.zip")


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_is_quiet(name, tmp_path):
    assert not faults(record(tmp_path, LOOK_ALIKES[name]))


def test_a_watched_metric_can_be_copied_and_pickled(tmp_path):
    def job():
        regress(metric := MeanAbsoluteError())
        assert copy.deepcopy(metric).compute() == pickle.loads(pickle.dumps(metric)).compute() == metric.compute()

    record(tmp_path, job)
