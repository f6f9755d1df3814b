"""Trainer's length grouping, asked for to speed up training, also reorders `predict`. Run on two ranks."""

import argparse
import tempfile

import torch.distributed as dist
from datasets import Dataset
from transformers import AutoTokenizer, GPT2Config, GPT2ForSequenceClassification, Trainer, TrainingArguments, set_seed


def tickets(numbers, tokenizer):
    rows = [{**tokenizer("Please" + " do" * (n * 5 % 7) + f" look at ticket {n}"), "label": n % 4} for n in numbers]
    return Dataset.from_list(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="turn length grouping off before predicting")
    args = parser.parse_args()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.pad_token = tokenizer.eos_token
    config = GPT2Config(
        n_embd=8, n_layer=1, n_head=1, n_positions=32, num_labels=4, pad_token_id=tokenizer.pad_token_id
    )

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            train_sampling_strategy="group_by_length",
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            num_train_epochs=1,
            # This model takes its own mean, which Trainer would otherwise multiply by the number of ranks.
            average_tokens_across_devices=False,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        model = GPT2ForSequenceClassification(config)
        trainer = Trainer(model, settings, train_dataset=tickets(range(32), tokenizer), processing_class=tokenizer)
        trainer.train()
        if args.fixed:
            trainer.args.train_sampling_strategy = "random"
        test = tickets(range(100, 116), tokenizer)
        output = trainer.predict(test)
    if trainer.is_world_process_zero():
        print("labels in the dataset:", list(test["label"]))
        print("labels from predict:  ", output.label_ids.tolist())
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
