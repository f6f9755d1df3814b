"""Each framework's own command, and the mistakes that it is run with. A function writes its config into `folder`."""

import json
from typing import NamedTuple

from tests.frameworks.data import ODD_LINES, write_chats, write_instructions

LIMIT = 96  # tokens; only the long rows are over it


class Case(NamedTuple):
    name: str
    finds: str | None = None
    lines: list[int] | None = None  # that the finding must name
    data: str | None = None  # the mistake in the file
    settings: dict = {}  # and in the config


def _config(folder, settings):
    (folder / "config.yaml").write_text(json.dumps(settings, indent=1))
    return "config.yaml"


def llamafactory(folder, model, case):
    write_chats(folder / "chats.jsonl", case.data)
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    about = {"file_name": "chats.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    (folder / "dataset_info.json").write_text(json.dumps({"chats": about}))
    settings = {
        "model_name_or_path": str(model),
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "full",
        "dataset_dir": ".",
        "dataset": "chats",
        "template": "smollm2",
        "cutoff_len": LIMIT,
        "output_dir": "out",
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
        "use_cpu": True,
        "report_to": "none",
    }
    return ["llamafactory-cli", "train", _config(folder, settings | case.settings)]


def swift(folder, model, case):
    write_chats(folder / "chats.jsonl", case.data)
    settings = {
        "model": model,
        "model_type": "llama",
        "template": "chatml",
        "tuner_type": "full",
        "dataset": "chats.jsonl",
        "max_length": LIMIT,
        "output_dir": "out",
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 1,
        "use_cpu": "true",
        "torch_dtype": "float32",
        "check_model": "false",
        "report_to": "none",
    }
    options = (settings | case.settings).items()
    return ["swift", "sft", *(word for name, value in options for word in (f"--{name}", str(value)))]


def axolotl(folder, model, case):
    write_chats(folder / "chats.jsonl", case.data)
    settings = {
        "base_model": str(model),
        "datasets": [{"path": "chats.jsonl", "ds_type": "json", "type": "chat_template"}],
        "dataset_num_proc": 0,
        "sequence_len": LIMIT,
        "output_dir": "out",
        "micro_batch_size": 4,
        "gradient_accumulation_steps": 1,
        "num_epochs": 1,
        "learning_rate": 0.0001,
        "optimizer": "adamw_torch",
        "sdp_attention": True,
        "bf16": False,
    }
    return ["axolotl", "train", _config(folder, settings | case.settings), "--launcher", "python"]


def litgpt(folder, model, case):
    write_instructions(folder / "chats.jsonl", case.data)
    settings = {
        "data": "JSON",
        "data.json_path": "chats.jsonl",
        "data.val_split_fraction": 0.05,
        "data.mask_prompt": "true",
        "data.num_workers": 0,
        "train.max_seq_length": LIMIT,
        "train.micro_batch_size": 4,
        "train.global_batch_size": 4,
        "train.epochs": 1,
        "eval.max_new_tokens": 2,
        "precision": "32-true",
        "out_dir": "out",
    }
    options = (settings | case.settings).items()
    return ["litgpt", "finetune_full", str(model), *(word for name, own in options for word in (f"--{name}", str(own)))]


def torchtune(folder, model, case):
    write_chats(folder / "chats.jsonl", case.data)
    sizes = {"num_layers": 1, "num_heads": 2, "num_kv_heads": 2, "embed_dim": 16, "intermediate_dim": 16}
    settings = {
        "tokenizer": {
            "_component_": "torchtune.models.qwen2.qwen2_tokenizer",
            "path": str(model / "vocab.json"),
            "merges_file": str(model / "merges.txt"),
            "special_tokens_path": str(model / "special.json"),
            "max_seq_len": case.settings.get("max_seq_len"),
        },
        "dataset": {
            "_component_": "torchtune.datasets.chat_dataset",
            "source": "json",
            "data_files": "chats.jsonl",
            "split": "train",
            "conversation_column": "messages",
            "conversation_style": "openai",
        },
        "model": {"_component_": "torchtune.models.qwen2.qwen2", "vocab_size": 49152, "max_seq_len": 512} | sizes,
        "checkpointer": {
            "_component_": "torchtune.training.FullModelTorchTuneCheckpointer",
            "checkpoint_dir": str(model),
            "checkpoint_files": ["model.pt"],
            "output_dir": "out",
            "model_type": "QWEN2",
        },
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": 0.0001},
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        "metric_logger": {"_component_": "torchtune.training.metric_logging.StdoutLogger"},
        "output_dir": "out",
        "seed": 0,
        "shuffle": True,
        "batch_size": 4,
        "epochs": 1,
        "max_steps_per_epoch": None,
        "gradient_accumulation_steps": 1,
        "optimizer_in_bwd": False,
        "resume_from_checkpoint": False,
        "enable_activation_checkpointing": False,
        "compile": False,
        "device": "cpu",
        "dtype": "fp32",
    }
    return ["tune", "run", "full_finetune_single_device", "--config", _config(folder, settings)]


HEALTHY = Case("healthy")
EMPTY = Case("empty replies", "empty-reply", ODD_LINES, "empty")

FRAMEWORKS = {
    llamafactory: [
        HEALTHY,
        EMPTY,
        Case("another model's template", "template-mismatch", settings={"template": "zephyr"}),
        Case("rows with two questions", "dropped-samples", ODD_LINES, "asks-twice"),
        Case("questions over the limit", "prompt-truncated", ODD_LINES, "long-question"),
    ],
    swift: [
        HEALTHY,
        EMPTY,
        Case("another model's template", "template-mismatch", settings={"template": "default"}),
        Case("long rows deleted", "dropped-samples", ODD_LINES, "long-question"),
        Case("long rows replaced", "dropped-samples", ODD_LINES, "long-question", {"lazy_tokenize": "true"}),
    ],
    axolotl: [
        HEALTHY,
        Case("healthy, packed", settings={"sample_packing": True, "micro_batch_size": 1, "sequence_len": 256}),
        Case("empty replies", "masked-labels", ODD_LINES, "empty"),
        Case("rows with two questions", "role-order", ODD_LINES, "asks-twice", {"sequence_len": 256}),
        Case("long rows dropped", "dropped-samples", ODD_LINES, "long-question"),
    ],
    litgpt: [
        HEALTHY,
        EMPTY,
        Case("questions over the limit", "masked-labels", ODD_LINES, "long-question"),
        Case("replies over the limit", "answer-truncated", ODD_LINES, "long-answer"),
    ],
    torchtune: [
        HEALTHY,
        EMPTY,
        # In this release, any length limit makes the tokenizer mask each row's last token.
        Case("a length limit", "stop-token-masked", settings={"max_seq_len": LIMIT}),
        # It raises on the first such row that it draws.
        Case("rows with two questions", "role-order|crash", ODD_LINES[-1:], "asks-twice"),
    ],
}
