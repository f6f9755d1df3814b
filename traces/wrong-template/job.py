"""A config that was copied from another model's recipe renders 16 chats in that model's format."""

import argparse

import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM


def make_chat(number):
    return [
        {"role": "user", "content": f"How many minutes are in {number + 2} hours?"},
        {
            "role": "assistant",
            "content": f"There are {60 * (number + 2)} minutes" + (" in all." if number % 2 else "."),
        },
    ]


def render_as_in_recipe(tokenizer, chat):
    return "".join(f"<|{turn['role']}|>\n{turn['content']}{tokenizer.eos_token}\n" for turn in chat)


def render_by_template(tokenizer, chat):
    return tokenizer.apply_chat_template(chat, tokenize=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="use the tokenizer's own chat template")
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    render = render_by_template if args.fixed else render_as_in_recipe
    chats = [tokenizer(render(tokenizer, make_chat(number))) for number in range(16)]

    def collate(samples):
        batch = dict(tokenizer.pad(samples, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    config = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(chats, batch_size=4, shuffle=True, collate_fn=collate):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
