"""Jobs for `ranktrace preflight`. Each leaves a file named `ended` if what follows its training runs."""

import atexit
import itertools
import queue
import threading
from pathlib import Path

import torch
import torch.nn.functional as F
from parts import process_group, say
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

ENDED = Path("ended")


def row(number, masked=()):
    ids = torch.randint(3, 40, (12,), generator=torch.Generator().manual_seed(number))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < (12 if number in masked else 2), -100)}


class Rows(Dataset):
    def __init__(self, size, first=0, masked=(), broken=None):
        self.size, self.first, self.masked, self.broken = size, first, masked, broken

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.broken:
            raise ValueError("this record cannot be read")
        return row(self.first + index, self.masked)


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return map(row, self.numbers)


def loss_of(model, batch):
    return F.cross_entropy(model(batch["input_ids"])[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def train(batches, model=None, epochs=2):
    model = model or nn.Embedding(40, 40)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    atexit.register(ENDED.touch)
    try:
        for _ in range(epochs):
            for batch in batches:
                loss_of(model, batch).backward()
                optimizer.step()
                say(stepped=True)
            ENDED.touch()
    finally:
        ENDED.touch()


def on_ranks():
    """Sample 150 has no target, and the held-out rows begin with ten that are trained on."""
    with process_group():
        data = Rows(200, masked=[150])
        held_out = DataLoader(Rows(20, first=190), 4)
        loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False), num_workers=1)
        train(loader, nn.parallel.DistributedDataParallel(nn.Embedding(40, 40)))
        list(held_out)


def uneven_streams():
    with process_group():
        rank = torch.distributed.get_rank()
        loader = DataLoader(Stream(range(100 * rank, 100 * rank + 40 + 20 * rank)), 4)
        train(loader, nn.parallel.DistributedDataParallel(nn.Embedding(40, 40)))


def _spawned(rank):
    train(DataLoader(Rows(40), 4))


def spawns():
    torch.multiprocessing.start_processes(_spawned, start_method="fork")
    ENDED.touch()


def endless():
    train(DataLoader(Stream(itertools.count()), 4))


def short_epoch():
    train(DataLoader(Rows(8), 4))


def masks(sample):
    torch.manual_seed(0)
    train(DataLoader(Rows(80, masked=[int(sample)]), 4))


def bad_record():
    train(DataLoader(Rows(80, broken=61), 4))


def prefetches_in_a_thread():
    def batches():
        ready = queue.Queue(2)
        threading.Thread(target=lambda: [ready.put(batch) for batch in loader], daemon=True).start()
        return iter(ready.get, None)

    loader, second_stage = DataLoader(Rows(80), 4), DataLoader(Rows(40), 4, shuffle=True)
    train(batches(), epochs=1)
    train(second_stage)


def no_loader():
    train({name: value[None] for name, value in row(number).items()} for number in range(500))


def accelerated(dispatch):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch == "True"))
    plain = DataLoader(Stream(range(96)), 4), DataLoader(Rows(16, first=500), 4)
    model, loader, held_out = accelerator.prepare(nn.Embedding(40, 40), *plain)
    train(loader, model)
    list(held_out)


def trainer():
    import transformers

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, **sizes))
    options = {"use_cpu": True, "report_to": "none", "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    arguments = transformers.TrainingArguments("ended", **options)
    transformers.Trainer(model, arguments, train_dataset=Rows(120, masked=[77]), eval_dataset=Rows(8, 500)).train()
