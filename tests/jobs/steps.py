"""What each step gets: empty and changing batches, uneven ranks, model-parallel peers and random augmentation."""

import numpy as np
import torch
import torch.distributed as dist
from common import CLASSES, FEATURES, RANKS, Learner, Points, classifier, main, point, scenario, sharded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler, default_collate


@scenario
def one_rank_reads_and_broadcasts(rank):
    learner, loader = Learner(classifier()), DataLoader(Points(range(48)), 4)
    for x, y in loader if rank == 0 else [(torch.empty(4, 8), torch.empty(4, dtype=torch.long)) for _ in range(12)]:
        dist.broadcast(x, 0)
        dist.broadcast(y, 0)
        learner.step(x, y)


@scenario
def no_batches(rank):
    Learner().fit(sharded(Points(range(18)), batch_size=8, drop_last=True))


@scenario
def empty_batch(rank):
    def collate(samples):
        x, y = default_collate(samples)
        return x[y >= 0], y[y >= 0]

    unlabelled = (12, 15, 18, 21)  # all of rank 0's second batch
    data = [(x, -1 if n in unlabelled else y) for n, (x, y) in enumerate(map(point, range(48)))]
    Learner().fit(sharded(data, shuffle=False, collate_fn=collate), epochs=1)


@scenario
def dtype_changes(rank):
    data = [(x.double() if n >= 36 else x, y) for n, (x, y) in enumerate(map(point, range(48)))]
    learner = Learner()
    for x, y in sharded(data, shuffle=False):
        learner.step(x.float(), y)


@scenario
def keys_change(rank):
    data = [{"x": x, "y" if n < 36 else "target": y} for n, (x, y) in enumerate(map(point, range(48)))]
    learner = Learner()
    for batch in sharded(data, shuffle=False):
        learner.step(batch["x"], batch.get("y", torch.zeros(4, dtype=torch.long)))


def uneven_shard(rank):
    return DataLoader(Points(range(100 * rank, 100 * rank + (12 if rank == 1 else 20))), 4, shuffle=True)


@scenario(timeout=4)
def uneven_hang(rank):
    Learner().fit(uneven_shard(rank), epochs=1)
    dist.barrier()


@scenario
def uneven_join(rank):
    learner = Learner()
    with learner.model.join():
        learner.fit(uneven_shard(rank), epochs=1)


@scenario
def uneven_eval(rank):
    Learner().score(DataLoader(Points(range(25)), 4, sampler=range(rank, 25, RANKS)))


class RowParallel(nn.Module):
    """Each peer multiplies its own columns of the input and the products are summed, so all need the same batch."""

    def __init__(self, mesh):
        super().__init__()
        self.group, self.columns = mesh.get_group("tp"), slice(mesh.get_local_rank("tp"), None, RANKS)
        self.weight = nn.Parameter(classifier().weight.detach()[:, self.columns].clone())

    def forward(self, x):
        own = x[:, self.columns] @ self.weight.T
        total = own.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + own - own.detach()


def tensor_parallel():
    mesh = init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("dp", "tp"))
    return Learner(RowParallel(mesh)), mesh


@scenario
def peers_differ(rank):
    learner, _ = tensor_parallel()
    learner.fit(sharded(Points(range(48))))


@scenario
def peers_agree(rank):
    learner, mesh = tensor_parallel()
    data = Points(range(24))
    learner.fit(DataLoader(data, 4, sampler=DistributedSampler(data, mesh["dp"].size(), mesh.get_local_rank("dp"))))


@scenario
def peers_broadcast(rank):
    learner, mesh = tensor_parallel()
    for x, y in DataLoader(Points(range(24)), 4, shuffle=True):
        for tensor in (x, y):
            dist.broadcast(tensor, 0, group=mesh.get_group("tp"))
        learner.step(x, y)


def numpy_noise():
    return np.random.randn(FEATURES)


@scenario
def workers_share_seed(rank):
    loader = sharded(Points(range(48), numpy_noise), num_workers=2, worker_init_fn=lambda _: np.random.seed(rank))
    Learner().fit(loader, epochs=1)


@scenario
def epochs_share_seed(rank):
    def seed_worker(worker):
        np.random.seed(10 * rank + worker)

    Learner().fit(sharded(Points(range(48), numpy_noise), num_workers=2, worker_init_fn=seed_worker))


class OwnGenerator(Points):
    """Forking copies the generator into each worker, and torch reseeds only the global ones."""

    def __init__(self, numbers, seed):
        super().__init__(numbers, lambda: self.rng.normal(size=FEATURES))
        self.rng = np.random.default_rng(seed)


@scenario
def workers_copy_generator(rank):
    Learner().fit(sharded(OwnGenerator(range(48), rank), num_workers=2), epochs=1)


MODULE_GENERATOR = np.random.default_rng(0)


class SharedGenerator(Points):
    def __init__(self, numbers):
        super().__init__(numbers, lambda: MODULE_GENERATOR.random(FEATURES))


@scenario
def workers_copy_module_generator(rank):
    Learner().fit(sharded(SharedGenerator(range(48)), num_workers=2), epochs=1)


@scenario
def workers_seeded_well(rank):
    Learner().fit(sharded(Points(range(48), numpy_noise), num_workers=2))


@scenario
def seed_never_used(rank):
    Learner().fit(sharded(Points(range(48)), num_workers=2, worker_init_fn=lambda _: np.random.seed(0)))


class Bigram(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, CLASSES), nn.Linear(CLASSES, vocabulary)

    def forward(self, idx, targets):
        logits = self.head(self.embed(idx))
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train_without_loader(seed):
    """As nanoGPT does: random windows of one long array, with targets that are already shifted."""
    corpus = torch.randint(64, (20_000,), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(seed)
    learner = Learner(nn.parallel.DistributedDataParallel(Bigram(64)))
    for _ in range(12):
        windows = torch.randint(len(corpus) - 16, (4, 1)) + torch.arange(16)
        _, loss = learner.model(corpus[windows], corpus[windows + 1])
        loss.backward()
        learner.optimizer.step()
        learner.optimizer.zero_grad()


@scenario
def no_loader(rank):
    train_without_loader(1337 + rank)


@scenario
def no_loader_one_seed(rank):
    train_without_loader(1337)


if __name__ == "__main__":
    main()
