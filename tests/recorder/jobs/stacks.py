"""Jobs on the training libraries, with tiny models and no download."""

import copy

import datasets
import lightning
import torch
import transformers
from parts import Learner, Numbered, numbers, process_group, say
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(60))]


def rows(count):
    """Row i begins with token i + 2."""
    return [{"input_ids": [index + 2, 5, 9, 7], "labels": index % 3} for index in range(count)]


def config(**more):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": len(WORDS)}
    return transformers.GPT2Config(**sizes | more, pad_token_id=0, bos_token_id=1, eos_token_id=1)


QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}


def dataset_rows():
    table = datasets.Dataset.from_dict({"own": range(40), "x": [[index, 0.5] for index in range(40)]})
    split = table.shuffle(seed=1).select(range(3, 37)).train_test_split(0.3, seed=2)
    mapped = split["train"].map(lambda row: {"y": row["own"] % 3}).filter(lambda row: row["own"] % 4)
    say(removed=sorted(own for own in split["train"]["own"] if not own % 4))
    sliced = table.select(range(10, 30)).shard(2, 1, contiguous=True).sort("own", reverse=True)
    for dataset in (
        split["train"],
        split["test"],
        mapped,
        mapped.flatten_indices(),
        sliced,
        copy.deepcopy(table.skip(33)),
    ):
        for batch in DataLoader(dataset.with_format("torch"), 4, shuffle=True):
            say(batch=batch["own"].tolist())


def trainer(options, resume=None):
    class Telling(transformers.Trainer):
        def training_step(self, model, inputs, *args, **kwargs):
            say(batch=(inputs["input_ids"][:, 0] - 2).tolist(), step=self.state.global_step + 1)
            return super().training_step(model, inputs, *args, **kwargs)

    with process_group():
        arguments = transformers.TrainingArguments(
            "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=2, **QUIET, **options
        )
        model = transformers.GPT2ForSequenceClassification(config(num_labels=3))
        Telling(model, arguments, train_dataset=datasets.Dataset.from_list(rows(40))).train(resume)


def word_tokenizer():
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")


def grpo():
    import trl

    prompts = datasets.Dataset.from_dict({"prompt": [f"w{number} w1 w2" for number in range(12)]})
    with process_group():
        options = {"num_generations": 4, "max_completion_length": 4, "bf16": False, "gradient_checkpointing": False}
        arguments = trl.GRPOConfig(
            "out",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            save_strategy="no",
            **QUIET,
            **options,
        )
        trl.GRPOTrainer(
            transformers.GPT2LMHeadModel(config()),
            lambda completions, **_: [float(len(text)) for text in completions],
            arguments,
            prompts,
            processing_class=word_tokenizer(),
        ).train()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Learner().model

    def training_step(self, batch, number):
        say(batch=numbers(batch[0]))
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def lightning_fit(steps, stateful, resume=None):
    from torchdata.stateful_dataloader import StatefulDataLoader

    lightning.seed_everything(0)
    loader = (StatefulDataLoader if stateful else DataLoader)(Numbered(48), 4, shuffle=True)
    saving = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=[saving], **quiet).fit(
        Module(), loader, ckpt_path=resume
    )


def counting_rows(count=240):
    """Each row counts up. Row 161 is noise, and row 229 alone holds the last word."""
    words = len(WORDS) - 3
    rows = [[2 + (7 * number + place) % words for place in range(16)] for number in range(count)]
    rows[161] = (2 + torch.randint(words, (16,), generator=torch.Generator().manual_seed(0))).tolist()
    rows[229][8] = len(WORDS) - 1
    return [{"input_ids": row, "labels": [-100, *row[1:]]} for row in rows]


def counter():
    """A language model whose embedding of the last word is NaN."""
    torch.manual_seed(0)
    plain = {"tie_word_embeddings": False, "embd_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0}
    model = transformers.GPT2LMHeadModel(config(n_embd=64, **plain))
    model.transformer.wte.weight.data[-1] = torch.nan
    return model


class InOrder:
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class Counting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = counter()

    def transfer_batch_to_device(self, batch, device, number):
        return {name: value.to(device, copy=True) for name, value in batch.items()}

    def training_step(self, batch, number):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def spikes_and_fails(stack):
    import trl

    rows = datasets.Dataset.from_list(counting_rows())
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1, **QUIET}
    options |= {"learning_rate": 0.01, "save_strategy": "no"}
    if stack == "Trainer":
        kind = type("Trainer", (InOrder, transformers.Trainer), {})
        with process_group():
            kind(counter(), transformers.TrainingArguments("out", **options), train_dataset=rows).train()
    elif stack == "TRL":
        arguments = trl.SFTConfig("out", bf16=False, **options)
        kind = type("SFTTrainer", (InOrder, trl.SFTTrainer), {})
        kind(counter(), arguments, train_dataset=rows, processing_class=word_tokenizer()).train()
    else:
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, **quiet)
        trainer.fit(Counting(), DataLoader(rows.with_format("torch"), 2))
