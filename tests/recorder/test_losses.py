"""Each sample's loss is the one that the job computed, however the job wrote it, and reading it changes nothing."""

import contextlib
import gc
import pickle
import random
import warnings
import weakref

import polars as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

import ranktrace
from ranktrace_analyzer.derived.loaders.epochs import training_loaders
from ranktrace_analyzer.derived.losses.batches import losses_of
from ranktrace_analyzer.derived.losses.samples import sample_losses
from tests.support.counting import VOCAB, Counter, counting, fit, next_token_loss
from tests.support.recorded import record


class FusedHead(torch.autograd.Function):
    """Its graph holds no log-probabilities that could be read."""

    @staticmethod
    def forward(context, logits, targets):
        context.shape = logits.shape
        return logits.log_softmax(-1).gather(2, targets.clamp(min=0)[..., None])[..., 0]

    @staticmethod
    def backward(context, gradient):
        return torch.zeros(context.shape), None


class Scorer(Counter):
    def forward(self, tokens, labels=None):
        logits = super().forward(tokens)
        if labels is None:
            return logits
        return {"log_probs": FusedHead.apply(logits[:, :-1], labels[:, 1:]).masked_fill(labels[:, 1:] < 0, 0)}


def in_chunks(logits, targets, dimension):
    if dimension == 0:
        logits, targets = logits.flatten(0, 1)[None], targets.flatten()[None]
    pairs = zip(logits.chunk(3, 1), targets.chunk(3, 1))
    return sum(F.cross_entropy(a.flatten(0, 1), b.flatten(), reduction="sum") for a, b in pairs)


def picked(logits, targets):
    chances = logits.log_softmax(-1).gather(2, targets.clamp(min=0)[..., None])[..., 0]
    return -(chances * (targets >= 0)).sum() / (targets >= 0).sum()


# Each is given the logits of all positions but the last, and the labels of all but the first.
STYLES = {
    "flat": lambda logits, targets: F.cross_entropy(logits.flatten(0, 1), targets.flatten()),
    "time-major": lambda x, y: F.cross_entropy(x.transpose(0, 1).flatten(0, 1), y.T.flatten(), reduction="sum"),
    "padded back": lambda x, y: F.cross_entropy(
        F.pad(x, (0, 0, 0, 1)).flatten(0, 1), F.pad(y, (0, 1), value=-100).flatten()
    ),
    "classes in the middle": lambda logits, targets: F.cross_entropy(logits.transpose(1, 2), targets),
    "unreduced": lambda x, y: (F.cross_entropy(x.transpose(1, 2), y.clamp(min=0), reduction="none") * (y >= 0)).sum(),
    "indexed": lambda logits, targets: F.nll_loss(logits[targets >= 0].log_softmax(-1), targets[targets >= 0]),
    "smoothed": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "flat chunks": lambda logits, targets: in_chunks(logits, targets, 0),
    "chunks of rows": lambda logits, targets: in_chunks(logits, targets, 1),
    "gather": picked,
    "fused": None,
}


def recorded_losses(trace):
    (loader,) = training_loaders(trace.run)
    return sample_losses(trace.run, loader, losses_of(trace.run, loader)).sort("sample")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("style", STYLES)
def test_each_samples_loss_is_its_own(style, seed, tmp_path):
    chance, model = random.Random(seed), Scorer()
    rows, truth = counting(count := chance.randint(9, 30) + 60 * (seed == 0), noisy=range(count)), {}
    for number, row in enumerate(rows):
        row["labels"][chance.sample(range(24), chance.randint(0, 15))] = -100
        row["index"] = number

    def job():
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in DataLoader(rows, chance.randint(2, 5), shuffle=True):
            ids, labels = (batch[name].to("cpu", copy=True) for name in ("input_ids", "labels"))
            logits, targets = model(ids)[:, :-1], labels[:, 1:]
            loss = STYLES[style](logits, targets) if STYLES[style] else -model(ids, labels)["log_probs"].sum()
            (loss / 3).backward()
            optimizer.step()
            sums = F.cross_entropy(logits.detach().transpose(1, 2), targets, reduction="none").sum(1)
            truth.update(zip(batch["index"].tolist(), zip(sums.tolist(), (targets >= 0).sum(1).tolist())))

    found = recorded_losses(record(tmp_path, job))
    assert found["count"].to_list() == [truth[number][1] for number in range(count)]
    assert found["sum"].to_list() == pytest.approx([truth[number][0] for number in range(count)], rel=1e-4)


def test_samples_that_a_collator_joins_keep_their_own_losses(tmp_path):
    rows = [{name: own[: 8 + number % 3] for name, own in row.items()} for number, row in enumerate(counting(45))]

    def collate(samples):
        batch = {name: torch.cat([sample[name] for sample in samples])[None] for name in samples[0]}
        return batch | {"position_ids": torch.cat([torch.arange(len(each["labels"])) for each in samples])[None]}

    trace = record(tmp_path, lambda: fit(Counter(), DataLoader(rows, 3, collate_fn=collate), next_token_loss))
    assert recorded_losses(trace)["count"].to_list() == [4, 5, 6] * 15


def test_a_step_that_reorders_its_batch_gives_no_sample_a_loss(tmp_path):
    def job():
        fit(
            Counter(), DataLoader(counting(8), 4), lambda model, b: next_token_loss(model, {k: b[k].flip(0) for k in b})
        )

    trace = record(tmp_path, job)
    assert trace.run.has_losses and not len(recorded_losses(trace))


def test_the_values_are_the_jobs_own_and_are_recorded_once_under_a_torch_function_mode(tmp_path):
    losses, norms = [], []

    def job():
        model, scaler = Counter(), torch.amp.GradScaler("cpu")
        for batch in DataLoader(counting(12), 4):
            with torch.device("cpu"):
                torch.autograd.backward(scaler.scale(loss := next_token_loss(model, batch)))
            losses.append(loss.item())
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e9).item())

    table = record(tmp_path, job).table("losses").collect()
    assert table.filter(kind="scaled-loss")["value"].to_list() == losses
    assert table.filter(pl.col("kind") != "scaled-loss")["value"].to_list() == norms


@pytest.mark.parametrize("saving", ["checkpoint", "hooks"])
def test_no_saved_tensor_is_unpacked_through_a_hook(saving, tmp_path):
    def job():
        def loss_of(model, batch):
            calls.append("forward")
            return next_token_loss(model, batch)

        def hooked(model, batch):
            with torch.autograd.graph.saved_tensors_hooks(lambda own: own, lambda own: calls.append("unpack") or own):
                return loss_of(model, batch)

        checkpointed = lambda *given: checkpoint(loss_of, *given, use_reentrant=False)  # noqa: E731
        fit(Counter(), DataLoader(counting(8), 4), hooked if saving == "hooks" else checkpointed)

    calls = []
    job()
    bare, calls = calls, []
    trace = record(tmp_path, job)
    assert calls == bare and trace.check(require="non-finite").verdict == "clean"
    assert len(trace.table("calls").collect()) == 2


def test_no_operation_of_the_recorder_passes_over_the_logits(tmp_path):
    """A dispatch mode would switch the recorder off, so the profiler watches."""

    def large_operations(recording):
        with recording, torch.profiler.profile(record_shapes=True) as profile:
            fit(Counter(), DataLoader(counting(8), 4), next_token_loss)
        events = (each for each in profile.events() if [4 * 23, VOCAB] in each.input_shapes)
        return sorted(each.name for each in events)

    bare, recorded = large_operations(contextlib.nullcontext()), large_operations(ranktrace.start(tmp_path / "trace"))
    for name in bare:
        recorded.remove(name)
    # Unreduced, `nll_loss` picks one value from each row.
    assert "aten::nll_loss" in recorded and all("nll_loss" in name or "detach" in name for name in recorded)


def test_a_loss_keeps_no_hook_and_a_dropped_graph_is_freed(tmp_path):
    def job():
        model, (one, other) = Counter(), DataLoader(counting(8), 4)
        (loss := next_token_loss(model, one)).backward()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            pickle.dumps(loss.detach())
        assert not loss._backward_hooks
        hidden = model.embed(other["input_ids"])
        alive, loss = weakref.ref(hidden), F.cross_entropy(model.head(hidden).flatten(0, 1), other["labels"].flatten())
        del hidden, loss
        assert alive() is None

    gc.disable()
    try:
        assert record(tmp_path, job).run.has_losses
    finally:
        gc.enable()


def test_looking_for_a_loops_batch_keeps_none_of_its_variables_alive(tmp_path):
    def job():
        model, batch, large = Counter(), default_collate(counting(4)), torch.zeros(3)
        model(batch["input_ids"])
        alive = weakref.ref(large)
        del large
        assert alive() is None
        held = locals()
        model(batch["input_ids"])
        assert "batch" in held

    (structure,) = record(tmp_path, job).run.events("structure")
    assert [path for path, *_ in structure["fields"]] == ["0", "labels"]


@pytest.mark.parametrize("move", ["to", "clone", "int", "slice, then to", "to, then slice", "copy_"])
def test_a_call_knows_its_batch_after(move, tmp_path):
    moves = {
        "to": lambda ids: ids.to(torch.int32),
        "clone": torch.Tensor.clone,
        "int": lambda ids: ids.int().long(),
        "slice, then to": lambda ids: ids[:, :-1].contiguous(),
        "to, then slice": lambda ids: ids.to("cpu", copy=True)[:, 1:],
        "copy_": lambda ids: torch.empty_like(ids).copy_(ids),
    }

    def job():
        model = Counter()
        for ids in [moves[move](batch["input_ids"]) for batch in DataLoader(counting(12), 4)][::-1]:
            model(ids)

    assert record(tmp_path, job).table("calls").collect().select("batch", "matched").rows() == [(2, 1), (1, 1), (0, 1)]


def test_following_copies_leaves_torch_as_it_was(tmp_path):
    class Marked(torch.Tensor):
        pass

    class Seeing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    def convert(x):
        return torch.Tensor.to(x, torch.float64).float().clone().contiguous().copy_(x) + 1

    def job():
        (x,) = DataLoader(torch.ones(3, 2), 3)
        for given in (x, x.as_subclass(Marked)):
            assert type(torch.compile(convert, backend="eager", fullgraph=True)(given)) is type(given)
        with torch.device("cpu"):
            assert torch.compile(convert, backend="aot_eager", fullgraph=True)(x).sum() == 12
        assert torch.fx.symbolic_trace(lambda own: own.float().clone())(x).sum() == 6
        assert nn.LazyLinear(3).to(torch.float64).float()(x).shape == (3, 3)
        with Seeing():
            x.clone()

    seen = []
    assert not record(tmp_path, job).run.gaps and seen == ["aten.clone.default"]


def test_two_losses_of_one_batch_are_told_apart_however_they_are_written(tmp_path):
    def job():
        model = Counter()
        optimizer = torch.optim.SGD(model.parameters(), 0)
        for batch in DataLoader(counting(80), 4):
            next_token_loss(model, batch).backward()
            (model(batch["input_ids"]).mean() * 0).backward()
            optimizer.step()

    trace = record(tmp_path, job)
    losses = losses_of(trace.run, training_loaders(trace.run)[0])
    assert losses["turn"].to_list() == [0, 1] * 20 and (losses["value"] == 0).to_list() == [False, True] * 20
