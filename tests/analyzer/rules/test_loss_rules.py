"""The rules on losses, on loops in one process. `tests/jobs/losses.py` has those that take several ranks."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.counting import Counter, counting, fit, next_token_loss, regression
from tests.support.recorded import bundled, faults, reason, record
from tests.support.truth import assert_bundle_agrees, assert_truth

NEW_RULES = {"non-finite", "loss-spike", "mask-ignored", "loss-scale", "contrastive-targets"}


def trace_of(folder, rows, loss_of=next_token_loss, **options):
    return record(folder, lambda: fit(Counter(), DataLoader(rows, 4), loss_of, **options))


def notes(trace):
    return {finding.rule: finding for finding in trace.check().findings if finding.severity == "note"}


def unreduced(model, batch, targets="input_ids"):
    logits = model(batch["input_ids"])[:, :-1]
    return F.cross_entropy(logits.transpose(1, 2), batch[targets][:, 1:], reduction="none")


def masked_mean(losses, mask):
    return (losses * mask).sum() / mask.sum()


# Healthy jobs.


def with_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return next_token_loss(model, batch)


def with_z_loss(model, batch):
    logits = model(batch["input_ids"])[:, :-1]
    return (
        F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())
        + 0.3 * logits.logsumexp(-1).square().mean()
    )


def with_a_loss_on_all_tokens_first(model, batch):
    return 0.1 * unreduced(model, batch).mean() + 0.5 * next_token_loss(model, batch)


def checkpointed(is_reentrant):
    def loss_of(model, batch):
        logits = checkpoint(model.head, model.embed(batch["input_ids"]), use_reentrant=is_reentrant)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())

    return loss_of


HEALTHY = {
    "plain": (next_token_loss, {}, "mask-ignored loss-scale"),
    "GradScaler": (next_token_loss, {"scaler": 2.0**126}, "mask-ignored loss-scale"),
    "autocast": (with_autocast, {}, "mask-ignored loss-scale"),
    "checkpoint": (checkpointed(False), {}, "mask-ignored"),
    "reentrant checkpoint": (checkpointed(True), {}, "mask-ignored"),
    "checkpointed loss": (lambda *given: checkpoint(next_token_loss, *given, use_reentrant=False), {}, ""),
    "compiled model": (next_token_loss, {"compiled": True}, "mask-ignored loss-scale"),
    "label smoothing": (lambda *given: next_token_loss(*given, label_smoothing=0.5), {}, "mask-ignored"),
    "z-loss": (with_z_loss, {}, "mask-ignored loss-scale"),
    "two losses": (with_a_loss_on_all_tokens_first, {}, "mask-ignored"),
    "summed": (lambda *given: next_token_loss(*given, reduction="sum") * 2, {}, "mask-ignored"),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_the_new_rules_are_quiet_on(name, tmp_path):
    loss_of, options, passes = HEALTHY[name]
    trace = trace_of(tmp_path, counting(160), loss_of, accumulate=2, **options)
    report = trace.check()
    assert_truth(report, [], passes=["non-finite", "loss-spike", *passes.split()])
    assert not NEW_RULES & {finding.rule for finding in report.findings}
    assert_bundle_agrees(trace, report, tmp_path / "bundle.zip")


# non-finite


LOSSES = {
    "mse_loss": F.mse_loss,
    "l1_loss": F.l1_loss,
    "huber_loss": F.huber_loss,
    "smooth_l1_loss": F.smooth_l1_loss,
    "binary_cross_entropy_with_logits": lambda x, y: F.binary_cross_entropy_with_logits(x - y, torch.full_like(y, 0.5)),
    "by hand": lambda outputs, targets: ((outputs - targets) ** 2).mean(),
}


def regress(folder, rows, loss=F.mse_loss, **options):
    def loss_of(model, batch):
        return loss(model(batch["x"]).squeeze(1), batch["y"])

    return record(folder, lambda: fit(nn.Linear(4, 1), DataLoader(rows, 4), loss_of, rate=0.05, **options))


@pytest.mark.parametrize("loss", LOSSES)
def test_a_spike_and_then_a_nan_are_traced_to_their_samples_in_a_regression(loss, tmp_path):
    rows = regression(400)
    rows[301]["y"] += 40
    rows[390]["x"][2] = torch.nan
    trace = regress(tmp_path, rows, LOSSES[loss], accumulate=2)
    finding = faults(trace)["non-finite"]
    assert (finding.severity, finding.samples, notes(trace)["loss-spike"].samples) == ("error", [390], [301])
    assert finding.message.endswith("first NaN in step 49, on rank 0: sample 390 holds NaN or infinity in field `x`")
    assert faults(bundled(trace))["non-finite"].samples == [390]


def test_a_sample_that_overflows_is_named_by_its_own_loss(tmp_path):
    rows = regression(40)
    rows[21]["y"] += 1e30
    finding = faults(regress(tmp_path, rows))["non-finite"]
    assert finding.samples == [21] and "infinite" in finding.message and "sample 21 alone" in finding.message


def test_batch_normalisation_spreads_a_nan_and_the_field_still_names_its_sample(tmp_path):
    rows, model = regression(40), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    rows[9]["x"][0] = torch.nan
    job = lambda: fit(model, DataLoader(rows, 4), lambda own, batch: F.mse_loss(own(batch["x"])[:, 0], batch["y"]))  # noqa: E731
    assert faults(record(tmp_path, job))["non-finite"].samples == [9]


def test_a_missing_target_that_never_reaches_the_loss_is_no_fault(tmp_path):
    rows = regression(40)
    rows[9]["y"] = torch.tensor(torch.nan)
    trace = regress(tmp_path, rows, lambda outputs, y: F.mse_loss(outputs[~y.isnan()], y[~y.isnan()]))
    assert_truth(trace.check(), [], passes=["non-finite"])


def test_weights_that_diverge_blame_no_sample(tmp_path):
    def loss_of(model, batch):
        if next(calls) == 5:
            model.head.weight.data.fill_(torch.nan)
        return next_token_loss(model, batch)

    calls = itertools.count()
    finding = faults(trace_of(tmp_path, counting(40), loss_of))["non-finite"]
    assert finding.samples == [] and "points away from the data" in finding.message


def test_a_gradient_norm_that_is_nan_before_any_loss_is(tmp_path):
    def loss_of(model, batch):
        return next_token_loss(model, batch) + (model.head.weight.sum() * (next(calls) != 3)).abs().sqrt()

    calls = itertools.count()
    assert (
        "the gradient norm is first NaN in step 4"
        in faults(trace_of(tmp_path, counting(40), loss_of))["non-finite"].message
    )


def test_the_nan_of_a_batch_with_no_target_follows_from_its_labels(tmp_path):
    rows = counting(40)
    for row in rows[8:12]:
        row["labels"].fill_(-100)
    trace = trace_of(tmp_path, rows)
    assert set(faults(trace)) == {"masked-labels"} and "has no target" in notes(trace)["non-finite"].message


@pytest.mark.parametrize("every, severity", [(10, "note"), (1, "error")])
def test_losses_that_overflow_under_a_scaler(every, severity, tmp_path):
    def loss_of(model, batch):
        return next_token_loss(model, batch) * (1 if next(calls) % every else torch.inf)

    calls = itertools.count(1)
    report = trace_of(tmp_path, counting(100), loss_of, scaler=1.0).check(select="non-finite")
    assert [finding.severity for finding in report.findings] == [severity]


# loss-spike


def scripted(folder, levels):
    """A regression whose nth batch has exactly the nth loss."""
    rows = [{"x": torch.zeros(4), "y": torch.tensor(level**0.5)} for level in levels for _ in range(4)]
    job = lambda: fit(nn.Linear(4, 1, False), DataLoader(rows, 4), lambda own, b: F.mse_loss(own(b["x"])[:, 0], b["y"]))  # noqa: E731
    return record(folder, job)


@pytest.mark.parametrize(
    "levels, jumps",
    [
        ([*(5 * 0.9**n for n in range(20)), 3.0, 0.5], True),
        ([*[1.0] * 20, 3.0, *[1.9] * 20], True),
        ([*[1.0] * 20, 3.0, *[2.1] * 20], False),
    ],
    ids=["on a falling curve", "it comes down", "it stays up"],
)
def test_what_counts_as_a_spike(levels, jumps, tmp_path):
    finding = notes(scripted(tmp_path, levels)).get("loss-spike")
    assert (finding is not None) == jumps
    assert not jumps or (finding.samples == [] and "points away from the data" in finding.message)


def test_a_spike_in_a_compiled_loss_names_only_its_batch(tmp_path):
    trace = trace_of(tmp_path, counting(200, noisy=[181]), torch.compile(next_token_loss, backend="aot_eager"))
    finding = notes(trace)["loss-spike"]
    assert finding.samples == [] and finding.message.endswith("not seen; the batch holds samples 180-183")
    assert reason(trace, "mask-ignored").startswith("skipped: the positions")


# mask-ignored


def picked(model, batch):
    return -model(batch["input_ids"])[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]


def indexed(model, batch, mask):
    return F.cross_entropy(model(batch["input_ids"])[:, :-1][mask], batch["input_ids"][:, 1:][mask])


def chunked(model, batch, mask):
    logits, targets = model(batch["input_ids"])[:, :-1], batch["input_ids"][:, 1:].masked_fill(~mask, -100)
    chunks = zip(logits.chunk(3, 1), targets.chunk(3, 1))
    return sum(F.cross_entropy(a.flatten(0, 1), b.flatten(), reduction="sum") for a, b in chunks) / mask.sum()


STYLES = {
    "unreduced": lambda model, batch, mask: masked_mean(unreduced(model, batch), mask),
    "gather": lambda model, batch, mask: masked_mean(picked(model, batch), mask),
    "indexed": indexed,
    "chunked": chunked,
}


@pytest.mark.parametrize("applied", ["loss_mask", "attention_mask"])
@pytest.mark.parametrize("style", STYLES)
def test_a_loss_that_applies_one_mask_or_another(style, applied, tmp_path):
    rows = [
        {"input_ids": row["input_ids"], "attention_mask": torch.ones(24).long(), "loss_mask": row["labels"] >= 0}
        for row in counting(16)
    ]
    trace = trace_of(tmp_path, rows, lambda model, batch: STYLES[style](model, batch, batch[applied][:, 1:].bool()))
    report = trace.check()
    if applied == "loss_mask":
        assert_truth(report, [], passes=["mask-ignored", "masked-labels"])
    else:
        assert_truth(report, ["mask-ignored"], samples=range(16), skips=["masked-labels"])
        assert report.faults[0].notes == ["they are 48 of the 368 that it scores in the 4 batches that were watched"]
    assert_bundle_agrees(trace, report, tmp_path / "bundle.zip")


def test_labels_that_are_all_0_or_1_are_no_mask(tmp_path):
    rows = [{"input_ids": row["input_ids"] % 2, "labels": row["input_ids"] % 2} for row in counting(16, range(16))]
    assert reason(trace_of(tmp_path, rows), "mask-ignored").startswith("passed")


def test_a_loss_on_the_input_ids_ignores_the_labels(tmp_path):
    assert set(faults(trace_of(tmp_path, counting(16), lambda *given: unreduced(*given).mean()))) == {"mask-ignored"}


def test_a_loop_with_no_loader_shows_the_mask_beside_its_input(tmp_path):
    def batches():
        return map(torch.utils.data.default_collate, zip(*[iter(counting(16))] * 4))

    trace = record(tmp_path, lambda: fit(Counter(), batches(), lambda *given: unreduced(*given).mean()))
    assert "`labels` leaves out" in faults(trace)["mask-ignored"].message


def test_a_pass_says_when_it_had_only_the_batch(tmp_path):
    def statement(folder, loss_of):
        return (
            trace_of(tmp_path / folder, counting(16), loss_of)
            .check(select="masked-labels")
            .rules[0]
            .coverage[0]
            .statement
        )

    assert statement("unseen", lambda model, batch: model(batch["input_ids"]).square().mean()).endswith("batch alone")
    assert not statement("seen", next_token_loss).endswith("batch alone")


# loss-scale


@pytest.mark.parametrize("factor, says", [(4, "4 times too much"), (1 / 4, "4 times too little"), (1, None), (2, None)])
@pytest.mark.parametrize("scaler", [None, 1024.0])
def test_accumulation_that_is_off_by_its_count(factor, says, scaler, tmp_path):
    trace = trace_of(
        tmp_path, counting(64), lambda *given: factor * next_token_loss(*given), accumulate=4, scaler=scaler
    )
    assert [says in finding.message for finding in trace.check().faults] == [True] * bool(says)
    assert reason(trace, "loss-scale").startswith("passed") == (factor == 1)


@pytest.mark.parametrize("factor, accumulate, is_fault", [(0.5, 2, False), (2, 2, False), (3, 3, True)])
def test_a_squared_error_may_be_halved_or_doubled(factor, accumulate, is_fault, tmp_path):
    trace = regress(tmp_path, regression(48), lambda x, y: factor * F.mse_loss(x, y), accumulate=accumulate)
    assert ("loss-scale" in faults(trace)) == is_fault


def test_a_term_beside_another_may_have_any_weight(tmp_path):
    def loss_of(model, batch):
        return 2 * next_token_loss(model, batch) + model.head.weight.square().sum()

    assert reason(trace_of(tmp_path, counting(32), loss_of, accumulate=2), "loss-scale").endswith("a weight of its own")


def test_gradients_that_the_job_divides_afterwards_are_not_judged(tmp_path):
    def divide(model):
        for parameter in model.parameters():
            parameter.grad.data /= 4

    trace = trace_of(tmp_path, counting(64), lambda *given: 4 * next_token_loss(*given), accumulate=4, then=divide)
    assert reason(trace, "loss-scale").endswith("its gradients are rescaled")


# A model input that was computed from its batch.


@pytest.mark.parametrize("skipped, status", [(6, "skipped"), (0, "failed")])
def test_a_checkpoint_may_be_one_batch_off_where_no_model_took_a_batch(skipped, status, tmp_path):
    def one_ahead(batches):
        return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))

    def job():
        model, loader = nn.Linear(4, 1), DataLoader(regression(64), 4)
        fit(model, itertools.islice(one_ahead(loader), 6), lambda own, batch: own(batch["x"] / 2).mean())
        torch.save({"step": 6}, tmp_path / "last.pt")
        torch.load(tmp_path / "last.pt")
        fit(model, one_ahead(itertools.islice(loader, skipped, None)), lambda own, batch: own(batch["x"] / 2).mean())

    assert reason(record(tmp_path, job), "resume-replay").startswith(status)


def test_a_resume_that_stops_while_it_throws_batches_away_has_replayed_nothing(tmp_path):
    def job():
        model, loader = nn.Linear(4, 1), DataLoader(regression(64), 4)
        fit(model, itertools.islice(loader, 6), lambda own, batch: own(batch["x"]).mean())
        torch.save({"step": 6}, tmp_path / "last.pt")
        torch.load(tmp_path / "last.pt")
        for _ in itertools.islice(loader, 5):
            torch.optim.SGD(model.parameters()).step()  # so that the pass trains, as it does on a rank that got further

    assert reason(record(tmp_path, job), "resume-replay").endswith("take a batch after the resume")


# Evaluation with no backward pass.


@pytest.mark.parametrize("evaluated, finds", [("train", ["train-eval-leak"]), ("test", []), ("both", []), ("only", [])])
def test_an_evaluation_that_merely_leaves_out_backward(evaluated, finds, tmp_path):
    def job():
        rows, model = counting(48), Counter()
        train = DataLoader(rows[:32], 4)
        test = DataLoader(rows[32:], 4) if evaluated != "only" else None
        fit(model, train, next_token_loss)
        for loader in {"test": [test], "both": [train, test]}.get(evaluated, [train]):
            for batch in loader:
                model(batch["input_ids"])

    report = record(tmp_path, job).check()
    assert_truth(report, finds, passes=["train-eval-leak"] * (evaluated in ("test", "both")))
    assert "in 1 epoch" in report.seen[1]
