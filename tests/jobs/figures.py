"""Evaluations that end in a number or a file, and hangs on the way there."""

import csv
import json
import pickle

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import RANKS, Points, classifier, folder, gather, main, scenario, sharded
from torch.utils.data import DataLoader, Sampler, Subset

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay"]


def uneven(rank):
    return DataLoader(Subset(Points(range(30)), [range(18), range(18, 26), range(26, 30)][rank]), 4)


@torch.no_grad()
def totals(loader):
    model, found = classifier(), torch.zeros(3)
    for x, y in loader:
        scores = model(x)
        found += torch.tensor([F.cross_entropy(scores, y) * len(y), (scores.argmax(1) % 2 == y % 2).sum(), len(y)])
    return found


@scenario
def sums_and_counts(rank):
    dist.all_reduce(totals(uneven(rank)))


@scenario
def mean_losses(rank):
    loss, _, count = totals(uneven(rank))
    dist.all_reduce(loss / count)


@scenario
def mean_token_losses(rank):
    """Every rank has as many rows, and rank 2 has more targets in them."""
    model, losses = classifier(), []
    with torch.no_grad():
        for x, y in sharded(Points(range(24)), shuffle=False):
            losses.append(F.cross_entropy(model(x), y.masked_fill(torch.arange(4) > 1 + rank, -100)))
    dist.all_reduce(torch.stack(losses).mean())


@scenario
def percentages(rank):
    _, right, count = totals(uneven(rank))
    dist.all_reduce(100 * right / count)


@scenario
def means_of_equal_shares(rank):
    found = totals(sharded(Points(range(30)), shuffle=False))
    dist.all_reduce(found[:2] / found[2])


@scenario
def means_of_each_batch(rank):
    for batch in sharded(Points(range(30)), shuffle=False):
        found = totals([batch])
        for each in found[:2] / found[2]:
            dist.all_reduce(each)


@scenario
def seconds(rank):
    totals(uneven(rank))
    dist.all_reduce(torch.tensor(0.3171 + rank / 7.3))


@scenario
def whole_percentages(rank):
    totals(uneven(rank))
    dist.all_reduce(torch.tensor(100 * [9 / 18, 6 / 8, 4 / 4][rank]))


@scenario
def whole_counts(rank):
    """A count of rows that were right, one of tokens, and a confusion matrix of floats."""
    count = totals(uneven(rank))[2]
    dist.all_reduce(torch.tensor([[9.0, 311.0], [6.0, 140.0], [4.0, 77.0]][rank]))
    totals(uneven(rank))
    dist.all_reduce(torch.bincount(torch.arange(int(count)) * 7, minlength=200).float())


@scenario
def all_right_or_all_wrong(rank):
    totals(uneven(rank))
    dist.all_reduce(torch.tensor(float(rank > 0)))


@scenario
def means_in_an_earlier_pass(rank):
    mean_losses(rank)
    sums_and_counts(rank)


def beside_sound_sums(rank, dtype):
    """A large reduction, a maximum, and one that ranks make from different lines."""
    sums_and_counts(rank)
    number = torch.tensor(1.37 * rank).to(dtype)
    dist.all_reduce(number.repeat(2000))
    dist.all_reduce(number.clone(), dist.ReduceOp.MAX)
    if rank:
        dist.all_reduce(number)
    else:
        dist.all_reduce(number)


@scenario
def floats_that_cannot_be_compared(rank):
    beside_sound_sums(rank, torch.float32)


@scenario
def integers_that_cannot_be_compared(rank):
    beside_sound_sums(rank, torch.int64)


@scenario
def only_integers_that_cannot_be_compared(rank):
    totals(uneven(rank))
    dist.all_reduce(torch.tensor(rank), dist.ReduceOp.MAX)


@scenario
def reduced_only_when_all_evaluate_everything(rank):
    share = list(range(rank, 30, RANKS))
    loader = DataLoader(Points(range(30)), 4, sampler=share)
    totals(loader)
    share[:] = range(30)
    dist.all_reduce(totals(loader))


@scenario
def never_merged(rank):
    totals(sharded(Points(range(30)), shuffle=False))


@scenario
def rollouts_from_shares(rank):
    """Every second batch ends a round, and the model then learns from what it made of both."""
    model, made = classifier(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x, _ in sharded(Points(range(48)), shuffle=False):
        with torch.no_grad():
            made.append(x + model(x).mean())
        if len(made) == 2:
            model.train()(torch.cat(made)).square().mean().backward()
            optimizer.step()
            made.clear()


@scenario
def merged_as_objects(rank):
    dist.all_gather_object([None] * RANKS, {"totals": totals(sharded(Points(range(30)), shuffle=False)).tolist()})


@scenario
def padding_counted(rank):
    dist.all_reduce(totals(sharded(Points(range(31)), shuffle=False)))


@scenario
def padding_taken_off(rank):
    found = totals(sharded(Points(range(31)), shuffle=False))
    found[2] -= min(rank, 1)
    dist.all_reduce(found)


@torch.no_grad()
def gathered_scores(count=47):
    model = classifier()
    return torch.stack(gather(torch.cat([model(x) for x, _ in sharded(Points(range(count)), shuffle=False)])))


def write_lines(path, scores):
    with open(path, "w") as file:
        for row in scores:
            print(json.dumps({"scores": row.tolist()}), file=file)


def write_table(path, scores):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("row", "animal"), *enumerate(NAMES[row.argmax()] for row in scores)])


def write_frame(path, scores):
    import pandas

    if path.suffix == ".csv":
        pandas.DataFrame(scores.numpy()).to_csv(path)
    else:
        pandas.DataFrame({"scores": scores.tolist()}).to_parquet(path)


def write_pickle(path, scores):
    with open(path, "wb") as file:
        pickle.dump({"scores": scores.numpy()}, file)


def write_each_way(rank, scores):
    writers = {"a.jsonl": write_lines, "b.csv": write_table, "c.csv": write_frame, "d.parquet": write_frame}
    for name, write in (writers | {"e.pkl": write_pickle}).items() if rank == 0 else ():
        write(folder() / name, scores)
    (folder() / f"log-{rank}.json").write_text(json.dumps({"losses": [0.1 * step for step in range(40)]}))
    (folder() / f"notes-{rank}.txt").write_text("It went well.\nOr did it, though?\n")
    dist.barrier()


@scenario
def files_in_order(rank):
    write_each_way(rank, gathered_scores().transpose(0, 1).flatten(0, 1)[:47])


@scenario
def files_with_padding(rank):
    write_each_way(rank, gathered_scores().transpose(0, 1).flatten(0, 1))


@scenario
def files_rank_by_rank(rank):
    write_each_way(rank, gathered_scores(48).flatten(0, 1))


@scenario
def file_with_questions(rank):
    scores, order = gathered_scores(48).flatten(0, 1), torch.arange(48).view(-1, RANKS).T.flatten()
    rows = [{"question": f"What is number {at}?", "answer": int(row.argmax())} for at, row in zip(order, scores)]
    if rank == 0:
        (folder() / "answers.json").write_text(json.dumps(rows))


@scenario
def numbered_from_a_thousand(rank):
    classes = gathered_scores(48).flatten(0, 1).argmax(1).tolist()
    if rank == 0:
        (folder() / "entry.csv").write_text(
            "Id,Class\n" + "".join(f"{1000 + at},{own}\n" for at, own in enumerate(classes))
        )


@scenario
def sorted_by_their_own_ids(rank):
    ids = 1 + torch.randperm(48, generator=torch.Generator().manual_seed(0))
    model, shares = classifier(), [None] * RANKS
    with torch.no_grad():
        batches = sharded([(x, ids[at]) for at, (x, _) in enumerate(Points(range(48)))], shuffle=False)
        dist.all_gather_object(shares, [row for x, own in batches for row in zip(own.tolist(), model(x).tolist())])
    if rank == 0:
        (folder() / "rows.json").write_text(json.dumps([{"n": n, "scores": own} for n, own in sorted(sum(shares, []))]))


@scenario
def one_file_for_all_ranks(rank):
    scores = gathered_scores(48)[rank]
    for turn in range(RANKS):
        if turn == rank:
            write_lines(folder() / "scores.jsonl", scores)
        dist.barrier()


@scenario
def keyed_by_a_counter(rank):
    merged = {at: row.tolist() for share in gathered_scores(60) for at, row in enumerate(share)}
    if rank == 0:
        (folder() / "scores.json").write_text(json.dumps(merged))


@scenario
def a_file_for_each_share(rank):
    for number, share in enumerate(gathered_scores(48)):
        if rank == 0:
            write_lines(folder() / f"share-{number}.jsonl", share)


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = classifier()

    def forward(self, x):
        return [{"boxes": row[:4].expand(1 + row.argmax() % 3, 4)} for row in self.head(x)]


@scenario
def detections_under_a_counter(rank):
    model, shares = Detector(), [None] * RANKS
    with torch.no_grad():
        found = [each for x, _ in sharded(Points(range(14)), shuffle=False) for each in model(x)]
    dist.all_gather_object(shares, [{"image": at, **each} for at, each in enumerate(found)])
    if rank == 0:
        torch.save(list({each["image"]: each for share in shares for each in share}.values()), folder() / "boxes.pt")


class PadsEveryBatch(Sampler):
    def __init__(self, count, rank):
        self.count, self.rank = count, rank

    def __iter__(self):
        for start in range(0, self.count, 4):
            yield [*range(start, start + 4), start, start][2 * self.rank : 2 * self.rank + 2]


@scenario
def class_names_after_padded_batches(rank):
    """As in DeBERTa's issue 147: every batch of 4 is padded to 6, and only the names of classes are written."""
    model, loader = classifier(), DataLoader(Points(range(20)), batch_sampler=PadsEveryBatch(20, rank))
    with torch.no_grad():
        steps = [model(x) for x, _ in loader]
    scores = torch.cat([share for step in steps for share in gather(step)])[:20]
    if rank == 0:
        lines = (f"{at}\t{NAMES[row.argmax()]}\n" for at, row in enumerate(scores))
        (folder() / "submit.tsv").write_text("".join(["index\tpredictions\n", *lines]))


def steps(each):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, (x, y) in enumerate(sharded(Points(range(48))), 1):
        F.cross_entropy(model(x), y).backward()
        each(step)
        optimizer.step()


@scenario(timeout=3)
def reduction_left_out(rank):
    steps(lambda step: (step, rank) == (2, 1) or dist.all_reduce(torch.ones(1)))


@scenario(timeout=3)
def barrier_on_one_rank(rank):
    steps(lambda step: dist.all_reduce(torch.ones(1)))
    if rank == 0:
        dist.barrier()
    dist.all_reduce(torch.ones(2))


@scenario(timeout=3)
def lists_of_unequal_length(rank):
    steps(lambda step: None)
    for _ in range(3 + (rank == 0)):
        gather(torch.ones(2))


@scenario
def barriers_from_two_branches(rank):
    if rank:
        dist.barrier()
    if not rank:
        dist.barrier()
    steps(lambda step: dist.all_reduce(torch.ones(1)))


if __name__ == "__main__":
    main()
