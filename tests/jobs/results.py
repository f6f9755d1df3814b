"""What is saved after a distributed evaluation: its order, its repeats and its gaps."""

import numpy as np
import torch
from common import FEATURES, RANKS, Points, classifier, folder, gather, main, report, scenario, sharded
from torch.nn.utils.rnn import pad_sequence


@torch.no_grad()
def predict(size):
    """This rank's (logits, labels) for each batch. Rank r has samples r, r + 3, r + 6 and so on."""
    model = classifier().eval()
    return [(model(x), y) for x, y in sharded(Points(range(size)), shuffle=False)]


def local_logits(size=30):
    return torch.cat([logits for logits, _ in predict(size)])


def interleave(slots):
    """Undo DistributedSampler's stride."""
    return torch.stack(slots, 1).flatten(0, 1)


def save(rank, values):
    report(values)
    if rank == 0:
        np.save(folder() / "predictions.npy", values.numpy())


@scenario
def right_logits(rank):
    save(rank, interleave(gather(local_logits(31)))[:31])


@scenario
def right_classes(rank):
    save(rank, interleave(gather(local_logits(31).argmax(1)))[:31])


@scenario
def right_probabilities(rank):
    save(rank, interleave(gather(local_logits(31).softmax(1)))[:31])


@scenario
def rank_major_logits(rank):
    save(rank, torch.cat(gather(local_logits())))


@scenario
def rank_major_classes(rank):
    save(rank, torch.cat(gather(local_logits().argmax(1))))


@scenario
def rank_major_probabilities(rank):
    save(rank, torch.cat(gather(local_logits())).softmax(1))


@scenario
def batch_interleaved(rank):
    save(rank, torch.cat([slot for logits, _ in predict(30) for slot in gather(logits)]))


@scenario
def labels_in_other_order(rank):
    logits, labels = map(torch.cat, zip(*predict(30), strict=True))
    results = {"logits": interleave(gather(logits)), "labels": torch.cat(gather(labels))}
    report(*results.values())
    if rank == 0:
        torch.save(results, folder() / "predictions.pt")


@scenario
def padding_kept_logits(rank):
    save(rank, interleave(gather(local_logits(31))))


@scenario
def padding_kept_classes(rank):
    save(rank, interleave(gather(local_logits(31))).argmax(1))


@scenario
def own_share_logits(rank):
    save(rank, local_logits())


@scenario
def own_share_probabilities(rank):
    save(rank, local_logits().softmax(1))


@scenario
def saved_with_ids(rank):
    results = {"ids": torch.cat(gather(torch.arange(rank, 30, RANKS))), "logits": torch.cat(gather(local_logits()))}
    report(*results.values())
    if rank == 0:
        torch.save(results, folder() / "predictions.pt")


@scenario
def file_per_rank(rank):
    np.save(folder() / f"predictions-{rank}.npy", local_logits().numpy())


@scenario
def preview(rank):
    logits = interleave(gather(local_logits()))
    report(logits)
    if rank == 0:
        np.save(folder() / "preview.npy", logits[:3].numpy())


class SumOverTime(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = classifier()

    def forward(self, frames):
        return self.head(frames.sum(1))


def longest_first(clips):
    order = sorted(range(len(clips)), key=lambda row: -len(clips[row]))
    return pad_sequence([clips[row] for row in order], batch_first=True), torch.tensor(order)


@torch.no_grad()
def predict_sorted(model, data, collate, restore):
    parts = []
    for inputs, order in sharded(data, shuffle=False, collate_fn=collate):
        logits = model.eval()(inputs)
        parts.append(logits[order.argsort()] if restore else logits)
    return interleave(gather(torch.cat(parts)))


def predict_clips(restore):
    generator = torch.Generator().manual_seed(0)
    clips = [torch.randn(2 + n * 5 % 7, FEATURES, generator=generator) for n in range(30)]
    return predict_sorted(SumOverTime(), clips, longest_first, restore)


@scenario
def length_sorted(rank):
    save(rank, predict_clips(restore=False))


@scenario
def length_sorted_restored(rank):
    save(rank, predict_clips(restore=True))


def predict_time_major(restore):
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(1, 50, (2 + n * 5 % 7,), generator=generator) for n in range(30)]

    def collate(rows):
        tokens, order = longest_first(rows)
        return tokens.T.contiguous(), order

    torch.manual_seed(0)
    model = torch.nn.Embedding(50, FEATURES)
    model.register_forward_hook(lambda module, inputs, output: output.sum(0))
    return predict_sorted(model, texts, collate, restore)


@scenario
def time_major_sorted(rank):
    save(rank, predict_time_major(restore=False))


@scenario
def time_major_restored(rank):
    save(rank, predict_time_major(restore=True))


if __name__ == "__main__":
    main()
