"""Small jobs on the libraries that clusters run: `jobs.py NAME [FAULT]`. None imports ranktrace."""

import os
import sys
import types
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

WORDS, ROWS = 64, 72
SENTENCES = np.random.default_rng(7).integers(2, WORDS, (ROWS, 10))


class Predictor(nn.Sequential):
    def __init__(self):
        torch.manual_seed(1)
        super().__init__(nn.Embedding(WORDS, 8), nn.Linear(8, WORDS))


def loss_of(logits, tokens):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def fit(batches):
    model = nn.parallel.DistributedDataParallel(Predictor())
    optimizer = torch.optim.Adam(model.parameters())
    for tokens in batches:
        optimizer.zero_grad()
        loss_of(model(tokens), tokens).backward()
        optimizer.step()


def _deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled on first use
    deepspeed.init_distributed("gloo")
    return deepspeed


def zero(part, fault=None):
    """Three steps of two micro-batches, a checkpoint, and in the second `part` the rest of the epoch."""
    model = Predictor()
    groups = [{"params": list(layer.parameters())} for layer in model]
    sharding = {"stage": 2, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    settings = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2, "zero_optimization": sharding}
    engine, *_ = _deepspeed().initialize(model=model, optimizer=torch.optim.Adam(groups), config=settings)
    if part == "second":
        engine.load_checkpoint("saved")
    done = 0 if fault else 2 * engine.global_steps
    for number, tokens in enumerate(DataLoader(SENTENCES, 3, sampler=DistributedSampler(SENTENCES))):
        if number >= done:
            engine.backward(loss_of(engine(tokens), tokens))
            engine.step()
        if part == "first" and engine.global_steps == 3:
            engine.save_checkpoint("saved")
            break


def deepspeed_pipeline(fault=None):
    deepspeed = _deepspeed()
    torch.manual_seed(1)
    stages = deepspeed.PipelineModule(list(Predictor()), num_stages=2, loss_fn=loss_of, partition_method="uniform")
    settings = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3}
    engine, *_ = deepspeed.initialize(model=stages, optimizer=torch.optim.Adam(stages.parameters()), config=settings)
    order = torch.Generator().manual_seed(dist.get_rank() if fault else 0)
    batches = iter(DataLoader(list(zip(SENTENCES, SENTENCES)), 4, shuffle=True, generator=order))
    for _ in range(ROWS // 12):
        engine.train_batch(batches)


def megatron_groups(fault=None):
    from megatron.core import parallel_state

    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    place = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
    fit(DataLoader(SENTENCES, 4, sampler=DistributedSampler(SENTENCES, *() if fault else place)))


def megatron_blend():
    from megatron.core.datasets import blended_megatron_dataset_builder as building
    from megatron.core.datasets import gpt_dataset, indexed_dataset

    dist.init_process_group("gloo")
    for name, rows in {"books": SENTENCES[:48], "news": SENTENCES[48:]}.items() if dist.get_rank() == 0 else ():
        corpus = indexed_dataset.IndexedDatasetBuilder(f"{name}.bin")
        for row in rows:
            corpus.add_document(torch.from_numpy(row), [len(row)])
        corpus.finalize(f"{name}.idx")
    dist.barrier()
    tokenizer = types.SimpleNamespace(eod=1, pad=0, vocab_size=WORDS, unique_identifiers={})
    resets = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
    blend = ["books", "news"], [2, 1]
    settings = gpt_dataset.GPTDatasetConfig(
        3, 8, blend, split="1,0,0", path_to_cache="cache", tokenizer=tokenizer, **resets
    )
    data, *_ = building.BlendedMegatronDatasetBuilder(
        gpt_dataset.GPTDataset, [60, 0, 0], lambda: True, settings
    ).build()
    model = nn.parallel.DistributedDataParallel(Predictor())
    optimizer = torch.optim.Adam(model.parameters())
    for batch in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
        F.cross_entropy(model(batch["tokens"]).transpose(1, 2), batch["labels"]).backward()
        optimizer.step()


def grain(fault=None):
    import grain

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    rows = grain.MapDataset.source(list(SENTENCES)).shuffle(seed=rank if fault else 0).repeat(3)
    fit(map(torch.from_numpy, (rows if fault else rows[rank::world]).batch(4).to_iter_dataset()))


def webdataset(fault=None):
    import webdataset

    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        with webdataset.ShardWriter("part-%d.tar", maxcount=ROWS // 4, verbose=0) as shards:
            for number, row in enumerate(SENTENCES):
                shards.write({"__key__": f"sentence-{number}", "npy": row})
    dist.barrier()
    split = iter if fault else webdataset.split_by_node
    data = webdataset.WebDataset("part-{0..3}.tar", shardshuffle=False, nodesplitter=split).decode()
    fit(batch["npy"] for batch in DataLoader(data, 4))


def predicts(rank_variable, size_variable, fault=None):
    """No process group: each task scores the share that its launcher's variables give it."""
    rank, size = int(os.environ[rank_variable]), int(os.environ[size_variable])
    model, sampler = Predictor(), DistributedSampler(SENTENCES, size + bool(fault), rank, shuffle=False)
    with torch.no_grad():
        torch.save(torch.cat([model(tokens) for tokens in DataLoader(SENTENCES, 4, sampler=sampler)]), f"{rank}.pt")


def trains(rank_variable="RANK", size_variable="WORLD_SIZE", fault=None):
    rank, size = int(os.environ[rank_variable]), int(os.environ[size_variable])
    dist.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=size)
    fit(DataLoader(SENTENCES, 4, sampler=None if fault else DistributedSampler(SENTENCES)))


if __name__ == "__main__":
    name, *arguments = (each for each in sys.argv[1:] if not each.startswith("--local_rank"))
    globals()[name](*arguments)
    if dist.is_initialized():
        dist.barrier()
