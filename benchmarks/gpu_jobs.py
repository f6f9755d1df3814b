"""Real models on one GPU, with random weights and data. None imports ranktrace. Each prints what its loop cost."""

import itertools
import sys

import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader, Dataset

from benchmarks.jobs import timed

WARM_UP_STEPS = 8
SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def run_loop(loader, step, steps):
    """Each step's result is read, as a loop that logs its loss does, so the host cannot run ahead of the device."""
    batches = iter(loader)
    for batch in itertools.islice(batches, WARM_UP_STEPS):
        step(batch).item()
    with timed(steps):
        for batch in itertools.islice(batches, steps):
            step(batch).item()


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


class Pictures(Dataset):
    def __init__(self):
        self.pictures = torch.randn(64, 3, 224, 224)

    def __len__(self):
        return 2**17

    def __getitem__(self, index):
        return self.pictures[index % 64] + index / len(self), index % 1000


def resnet50(steps=60):
    """256 images a step in float32, from 8 workers, under bf16 autocast."""
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    model = model.to("cuda", memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)

    def step(batch):
        pictures, labels = (part.to("cuda", non_blocking=True) for part in batch)
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(pictures.contiguous(memory_format=torch.channels_last)).logits, labels)
        return update(optimizer, loss)

    run_loop(DataLoader(Pictures(), 256, shuffle=True, num_workers=8, pin_memory=True), step, steps)


def _language_model(steps):
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2_135M)).bfloat16()
    rows = torch.randint(3, SMOLLM2_135M["vocab_size"], (8 * (steps + WARM_UP_STEPS + 1), 2048))
    is_prompt = torch.arange(2048) < 512
    samples = [{"input_ids": ids, "labels": ids.masked_fill(is_prompt, -100)} for ids in rows]
    return model, DataLoader(samples, 8, shuffle=True, pin_memory=True)


def _on_device(batch):
    return {name: value.to("cuda", non_blocking=True) for name, value in batch.items()}


def llama(steps=40):
    """8 x 2,048 tokens a step, in bf16."""
    model, loader = _language_model(steps)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(batch):
        loss = model(**_on_device(batch)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run_loop(loader, step, steps)


def llama_evaluation(steps=80):
    """Logits of 8 x 2,048 x 49,152 in bf16, and no loss, whose own temporaries would hide the recorder's."""
    model, loader = _language_model(steps)
    model.eval()
    with torch.no_grad():
        run_loop(loader, lambda batch: model(_on_device(batch)["input_ids"], use_cache=False).logits[0, 0, 0], steps)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
