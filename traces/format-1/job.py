"""The job that `trace/` and `bundle.zip` were recorded from, once, on two ranks. It fills every table of format 1."""

import numpy as np
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader, DistributedSampler, Subset
from transformers import PreTrainedTokenizerFast

import ranktrace

WORDS = ["<pad>", "<start>", "<end>", "user", "assistant", "system", ":", "add", "is", "?", *map(str, range(40))]


def make_tokenizer():
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
    tokenizer.add_tokens(["<start>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}<start>{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    return tokenizer


def chat(number):
    turns = [("user", f"add {number} 1 ?")] * (1 + (number == 7)) + [("assistant", f"is {number + 1}")]
    return {"id": f"chat-{number}", "messages": [{"role": role, "content": text} for role, text in turns]}


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    tokenizer, chats = make_tokenizer(), [chat(number) for number in range(20)]
    ranktrace.records("chats", chats, id="id")

    def loader(numbers, shuffle):
        def collate(samples):
            messages = [sample["messages"] for sample in samples]
            batch = tokenizer.apply_chat_template(messages, padding=True, return_tensors="pt", return_dict=True)
            return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

        data = Subset(chats, numbers)
        return DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=shuffle), collate_fn=collate)

    tokenizer("add")
    layers = torch.nn.Sequential(torch.nn.Embedding(len(WORDS), 4), torch.nn.Linear(4, len(WORDS)))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in loader(range(12), shuffle=True):
        logits = model(batch["input_ids"])
        torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        own = torch.cat([layers.eval()(batch["input_ids"]) for batch in loader(range(12, 20), shuffle=False)])
    slots = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(slots, own)
    if dist.get_rank() == 0:
        torch.save({"model": layers.state_dict(), "step": 3}, "checkpoint.pt")
        np.save("logits.npy", torch.cat(slots).numpy())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
