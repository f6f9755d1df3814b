"""Three epochs over a file of 320 support chats, in which one reply was saved garbled. Run on two ranks."""

import argparse
import codecs
import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

TOWNS = ("Leeds", "Lyon", "Porto", "Turin", "Ghent")
GARBLED = 211


def write_chats(path, fixed):
    with path.open("w") as file:
        for number in range(320):
            town = TOWNS[number * 7 % len(TOWNS)]
            reply = f"Your parcel left {town} this morning" + (", and comes today." if number % 3 else ".")
            if number == GARBLED and not fixed:
                reply = codecs.encode(reply, "rot13")
            print(json.dumps({"question": f"Where is parcel {7000 + number}?", "reply": reply}), file=file)


def encode(tokenizer, row):
    question = [{"role": "user", "content": row["question"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=True)["input_ids"]
    chat = [*question, {"role": "assistant", "content": row["reply"]}]
    ids = tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


def collate(samples):
    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)

    return {
        "input_ids": padded([sample["input_ids"] for sample in samples], 0),
        "attention_mask": padded([[1] * len(sample["input_ids"]) for sample in samples], 0),
        "labels": padded([sample["labels"] for sample in samples], -100),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="repair the garbled reply")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    path = Path("chats.jsonl")
    if dist.get_rank() == 0:
        write_chats(path, args.fixed)
    dist.barrier()

    chats = [encode(tokenizer, json.loads(line)) for line in path.read_text().splitlines()]
    sampler = DistributedSampler(chats)
    loader = DataLoader(chats, batch_size=4, sampler=sampler, collate_fn=collate)
    config = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1
    )
    model = torch.nn.parallel.DistributedDataParallel(LlamaForCausalLM(config))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for batch in loader:
            loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")
        print(f"epoch {epoch} loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after the model is freed: gloo can deadlock if DDP outlives its group
