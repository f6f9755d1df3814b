"""Seq2SeqTrainer returns 16 predictions for 13 samples. Run on two ranks."""

import argparse
import tempfile

import torch.distributed as dist
from datasets import Dataset
from transformers import (
    AutoTokenizer,
    BartConfig,
    BartForConditionalGeneration,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    set_seed,
)


class TrimmingTrainer(Seq2SeqTrainer):
    def evaluation_loop(self, *args, **kwargs):
        # Seq2SeqTrainer swaps in a plain gather, which keeps the samples that fill out the last batch.
        self.gather_function = self.accelerator.gather_for_metrics
        return super().evaluation_loop(*args, **kwargs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="gather with gather_for_metrics, as Trainer does")
    args = parser.parse_args()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    end = tokenizer.eos_token
    test = Dataset.from_list(
        [
            dict(tokenizer(f"Room {n} is" + " very" * (n % 3) + f" cold.{end}", text_target=f"Heat room {n}.{end}"))
            for n in range(13)
        ]
    )
    config = BartConfig(
        vocab_size=len(tokenizer),
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=tokenizer.eos_token_id,
    )
    model = BartForConditionalGeneration(config)

    with tempfile.TemporaryDirectory() as folder:
        settings = Seq2SeqTrainingArguments(
            folder, per_device_eval_batch_size=4, use_cpu=True, report_to="none", disable_tqdm=True
        )
        trainer_class = TrimmingTrainer if args.fixed else Seq2SeqTrainer
        trainer = trainer_class(model, settings, DataCollatorForSeq2Seq(tokenizer, model), processing_class=tokenizer)
        output = trainer.predict(test, ignore_keys=["past_key_values", "encoder_last_hidden_state"])
    if trainer.is_world_process_zero():
        print(f"{len(output.predictions)} predictions for {len(test)} samples")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
