"""TRL's SFTTrainer accepts ShareGPT records, and renders their roles as "human" and "gpt". Run on two ranks."""

import argparse
import tempfile

import torch.distributed as dist
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

ROLES = {"human": "user", "gpt": "assistant"}


def make_record(number):
    question = f"How many legs do {number + 2} {'spiders' if number % 2 else 'small dogs'} have?"
    answer = f"They have {(number + 2) * (8 if number % 2 else 4)} legs."
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


def as_messages(record):
    return {"messages": [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="rename the roles to user and assistant first")
    args = parser.parse_args()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    records = [make_record(number) for number in range(16)]
    dataset = Dataset.from_list([as_messages(record) for record in records] if args.fixed else records)
    config = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
    )

    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            per_device_train_batch_size=2,
            num_train_epochs=1,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = SFTTrainer(LlamaForCausalLM(config), settings, train_dataset=dataset, processing_class=tokenizer)
        trainer.train()
    if trainer.is_world_process_zero():
        print(tokenizer.decode(trainer.train_dataset[0]["input_ids"]))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
