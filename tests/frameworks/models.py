"""Saves a tiny model with a real tokenizer: `models.py KIND FOLDER`. Each kind runs in its framework's environment."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import torch

VOCABULARY = 49152


def transformers_model(folder, tokenizer_name):
    import transformers
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "special_tokens_map.json"):
        shutil.copy(hf_hub_download(tokenizer_name, name), folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes, **ids)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def litgpt_model(folder):
    import litgpt
    import yaml

    sizes = {"n_layer": 1, "n_head": 2, "n_query_groups": 2, "n_embd": 16, "intermediate_size": 16}
    config = litgpt.Config.from_name("SmolLM2-135M-Instruct", **sizes, head_size=8)
    (folder / "model_config.yaml").write_text(yaml.safe_dump(dataclasses.asdict(config)))
    torch.save(litgpt.GPT(config).state_dict(), folder / "lit_model.pth")


def torchtune_model(folder):
    from torchtune.models.qwen2 import qwen2

    torch.save(qwen2(VOCABULARY, 1, 2, 2, 16, 16, 512).state_dict(), folder / "model.pt")
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    (folder / "special.json").write_text(json.dumps({"added_tokens": added}))


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[f"{sys.argv[1]}_model"](Path(sys.argv[2]), *sys.argv[3:])
