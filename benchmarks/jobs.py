"""Training loops to time with and without recording. None imports ranktrace. Each prints what its loop cost."""

import contextlib
import json
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.text import CHAT_TOKENIZER, conversations, paragraphs

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")


@contextlib.contextmanager
def timed(steps):
    if dist.is_initialized():
        dist.barrier()
    time.sleep(1)  # set-up is over, for the recorder's writer too
    wall, cpu, thread = time.perf_counter(), time.process_time(), time.thread_time()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    wall, thread = time.perf_counter() - wall, time.thread_time() - thread
    time.sleep(1)  # so that the writer's work on the last batches is counted
    cost = {"wall": wall, "cpu": time.process_time() - cpu, "thread": thread, "steps": steps}
    if torch.cuda.is_initialized():
        cost["device"] = torch.cuda.max_memory_allocated()
        cost["pinned"] = torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0)
    os.write(1, f"\nLOOP {json.dumps(cost)}\n".encode())


class Windows(torch.utils.data.Dataset):
    def __init__(self, size, length=64):
        self.rows = torch.randint(3, 256, (size + length,)).unfold(0, length, 1)[:size]
        self.is_prompt = torch.arange(length) < length // 3

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index], "labels": self.rows[index].masked_fill(self.is_prompt, -100)}


def short_steps(steps=600):
    """One transformer layer, 64 wide, under DDP."""
    dist.init_process_group("gloo")
    data = Windows(steps * 8 * dist.get_world_size())
    layer = nn.TransformerEncoderLayer(64, 1, 256, dropout=0, batch_first=True)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Embedding(256, 64), layer, nn.Linear(64, 256)).to(DEVICE)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(data, 8, sampler=DistributedSampler(data))
    with timed(steps):
        for batch in loader:
            logits = model(batch["input_ids"].to(DEVICE))
            F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten().to(DEVICE)).backward()
            optimizer.step()
            optimizer.zero_grad()


def _arguments(steps):
    quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    plain = {"use_cpu": DEVICE == "cpu", "bf16": False, "gradient_checkpointing": False, "dataloader_pin_memory": False}
    return quiet | plain | {"output_dir": tempfile.mkdtemp(), "max_steps": steps, "per_device_train_batch_size": 2}


def _tiny_llama(vocabulary):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, **sizes)
    )


def trainer(steps=600):
    """Trainer on a model so small that a step is nearly all overhead."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    texts = [text[start:] for start in range(2) for text in paragraphs()]
    rows = dict(tokenizer(texts, truncation=True, max_length=24)) | {"labels": [len(text) % 2 for text in texts]}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    arguments = transformers.TrainingArguments(**_arguments(steps))
    loop = transformers.Trainer(
        model, arguments, train_dataset=datasets.Dataset.from_dict(rows), processing_class=tokenizer
    )
    with timed(steps):
        loop.train()


def trl(steps=200):
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_TOKENIZER)
    system = {"role": "system", "content": "Be brief."}
    short = [[system] + [turn | {"content": turn["content"][:24]} for turn in turns] for turns in conversations()]
    data = datasets.Dataset.from_dict({"messages": short})
    arguments = SFTConfig(assistant_only_loss=True, **_arguments(steps))
    loop = SFTTrainer(_tiny_llama(len(tokenizer)), arguments, train_dataset=data, processing_class=tokenizer)
    with timed(steps):
        loop.train()


def distilgpt2(steps=5):
    """Evaluation, with logits of 4 x 128 x 50,257."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(DEVICE).eval()
    rows = torch.tensor(tokenizer(" ".join(paragraphs()[:400]))["input_ids"][: steps * 512]).view(-1, 128)
    with timed(steps), torch.no_grad():
        for ids in DataLoader(rows, 4):
            model(ids.to(DEVICE), labels=ids.to(DEVICE))


def resnet18(steps=3):
    import transformers

    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    model = transformers.ResNetForImageClassification(config).to(DEVICE).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    data = torch.utils.data.TensorDataset(torch.randn(steps * 16, 3, 224, 224), torch.randint(2, (steps * 16,)))
    with timed(steps):
        for images, labels in DataLoader(data, 16, shuffle=True):
            model(images.to(DEVICE), labels=labels.to(DEVICE)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
