"""Predictions in other forms than logits: decisions, text, several a sample, several sets, and arrays of no sample."""

import numpy as np
import torch
import torch.distributed as dist
from common import FEATURES, RANKS, Points, classifier, folder, gather, main, scenario, sharded
from results import interleave, local_logits, save
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, Subset

import ranktrace


def head(outputs, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(FEATURES, outputs, bias=False).eval()


@torch.no_grad()
def outputs_of(model, loader):
    return torch.cat([model(x) for x, _ in loader])


def local_scores(outputs=1, size=60):
    return outputs_of(head(outputs), sharded(Points(range(size)), shuffle=False))


@scenario
def rank_major_sigmoid(rank):
    save(rank, torch.cat(gather(local_scores())).sigmoid().squeeze(1))


@scenario
def rank_major_thresholds(rank):
    save(rank, (torch.cat(gather(local_scores(5))).sigmoid() > 0.5).float())


@scenario
def right_decisions(rank):
    scores = interleave(gather(local_scores(size=61)))[:61]
    save(rank, scores.sigmoid())
    save(rank, (scores > 0).long())


def split_head(rank, is_restored):
    """All ranks predict the same rows, last first, and the output is summed over them as the job first uses it."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module  # it is slow

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 6), torch.nn.Linear(6, 5)).eval()
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (RANKS,), mesh_dim_names=("tp",)), plan)
    scores = outputs_of(model, DataLoader(Points(range(32)), 4, sampler=range(31, -1, -1)))
    save(rank, scores.flip(0) if is_restored else scores)


@scenario
def split_head_unsorted(rank):
    split_head(rank, is_restored=False)


@scenario
def split_head_restored(rank):
    split_head(rank, is_restored=True)


@scenario
def rescaled_before_gather(rank):
    save(rank, torch.cat(gather(local_scores() * 3.7 + 20)))


def named_texts(rank, order, with_ids, size=31):
    texts = [f"class {number}" for number in order(gather(local_logits(size).argmax(1))).tolist()]
    ids = order(gather(torch.arange(rank, size + -size % RANKS, RANKS) % size)).tolist()
    if rank == 0:
        ranktrace.results("answers", texts, ids=ids if with_ids else None)


@scenario
def named_with_ids(rank):
    named_texts(rank, torch.cat, with_ids=True, size=30)


@scenario
def named_padding_with_ids(rank):
    named_texts(rank, torch.cat, with_ids=True)


@scenario
def named_padding_without_ids(rank):
    named_texts(rank, interleave, with_ids=False)


@scenario
def ids_assumed(rank):
    logits = torch.cat(gather(local_logits()))
    if rank == 0:
        ranktrace.results("logits", logits, ids=list(range(30)))


@scenario
def ids_in_own_file(rank):
    save(rank, torch.cat(gather(local_logits())))
    np.save(folder() / f"ids-{rank}.npy", torch.cat(gather(torch.arange(rank, 30, RANKS))).numpy())


def two_sets(rank, test_order):
    sets = [sharded(Points(range(start, start + size)), shuffle=False) for start, size in ((0, 31), (100, 24))]
    for epoch in range(3):
        validation, test = (gather(outputs_of(head(10, epoch), loader)) for loader in sets)
        save(rank, interleave(validation)[:31])
        save(rank, test_order(test))


@scenario
def two_sets_right(rank):
    two_sets(rank, interleave)


@scenario
def two_sets_one_wrong(rank):
    two_sets(rank, torch.cat)


@scenario
@torch.no_grad()
def several_a_sample(rank):
    model, loader = classifier().eval(), sharded(Points(range(30)), shuffle=False)
    draws = torch.cat([model(x.repeat_interleave(2, 0) + torch.randn(2 * len(x), FEATURES)) for x, _ in loader])
    save(rank, interleave(gather(draws.unflatten(0, (-1, 2)))).flatten(0, 1))
    save(rank, interleave(gather(torch.cat([y for _, y in loader]))).repeat_interleave(2))


@scenario
def shuffled_on_one_rank(rank):
    if rank == 0:
        save(rank, outputs_of(classifier().eval(), DataLoader(Points(range(30)), 4, shuffle=True)))


@scenario
@torch.no_grad()
def features_with_labels(rank):
    if rank == 0:
        model = classifier().eval()
        steps = [(model(x), y) for x, y in DataLoader(Points(range(30)), 4, shuffle=True)]
        for column in zip(*steps, strict=True):
            save(rank, torch.cat(column))


@scenario
def every_rank_evaluates(rank):
    save(rank, outputs_of(classifier().eval(), DataLoader(Points(range(30)), 4)))


@scenario
def subset_a_rank(rank):
    own = Subset(Points(range(30)), range(10 * rank, 10 * rank + 10))
    save(rank, torch.cat(gather(outputs_of(classifier().eval(), DataLoader(own, 4)))))


@scenario
def blocks_interleaved(rank):
    loader = DataLoader(Points(range(30)), 4, sampler=range(10 * rank, 10 * rank + 10))
    save(rank, interleave(gather(outputs_of(classifier().eval(), loader))))


@scenario
def gathered_in_subgroup(rank):
    logits, pair = local_logits(), dist.new_group([0, 1])
    if rank < 2:
        slots = [torch.empty_like(logits) for _ in range(2)]
        dist.all_gather(slots, logits, group=pair)
        save(rank, interleave(slots))


@scenario
@torch.no_grad()
def sorted_in_loop(rank):
    model, parts = classifier().eval(), []
    for x, _ in sharded(Points(range(30)), shuffle=False):
        order = x[:, 0].argsort()
        parts.append(model(x[order])[order.argsort()])
    save(rank, interleave(gather(torch.cat(parts))))


@scenario
def not_predictions(rank):
    logits = interleave(gather(local_logits(31)))[:31]
    resampled, hardest = logits[torch.randint(31, (31,))], logits[logits[:, 0].argsort()[:20]]
    for values in (torch.randn(33, 10), torch.randperm(31), torch.zeros(11), logits.T @ logits, resampled, hardest):
        save(rank, values)


if __name__ == "__main__":
    main()
