"""Two epochs over 16 support chats whose speakers are renamed in place on every read. Run on two ranks."""

import argparse
import copy

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM


def make_chat(number):
    return [
        {"role": "customer", "content": f"Where is parcel {700 + number}?"},
        {"role": "agent", "content": f"It left depot {number} today."},
        {"role": "customer", "content": "When will it come?"},
        {"role": "agent", "content": f"In {2 + number % 5} days" + (", with luck." if number % 2 else ".")},
    ]


class SupportChats(Dataset):
    def __init__(self, tokenizer, fixed):
        self.chats, self.tokenizer, self.fixed = [make_chat(number) for number in range(16)], tokenizer, fixed

    def __len__(self):
        return len(self.chats)

    def __getitem__(self, index):
        chat = copy.deepcopy(self.chats[index]) if self.fixed else self.chats[index]
        for turn in chat:
            # On a second read no turn says "customer" any more, so all of them become the assistant's.
            turn["role"] = "user" if turn["role"] == "customer" else "assistant"
        return self.tokenizer.apply_chat_template(chat, return_dict=True)

    def collate(self, samples):
        batch = dict(self.tokenizer.pad(samples, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="rename the speakers in a copy")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")

    chats = SupportChats(tokenizer, args.fixed)
    sampler = DistributedSampler(chats)
    loader = DataLoader(chats, batch_size=2, sampler=sampler, collate_fn=chats.collate)
    config = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
    )
    model = torch.nn.parallel.DistributedDataParallel(LlamaForCausalLM(config))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in loader:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch} loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after the model is freed: gloo can deadlock if DDP outlives its group
