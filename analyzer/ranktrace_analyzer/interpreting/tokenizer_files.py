"""Reads the tokenizer that `--tokenizer` names. Its template is rendered here, since nothing in a trace is ever run."""

import json
import re
import time
from pathlib import Path
from typing import Any

from ranktrace.format.made_up import render_all
from ranktrace_analyzer.errors import RanktraceError


def _renderings(source: str, special: dict[str, str]) -> dict[str, str]:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # These two tags are transformers' own, and write nothing.
    source = re.sub(r"(?<=%)(-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if 1"), source)
    names = {f"{name}_token": text for name, text in special.items()} | {"strftime_now": time.strftime}
    return render_all(
        lambda turns, **options: environment.from_string(source).render(messages=turns, **names, **options)
    )


def special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Of a `tokenizer_config.json`."""
    tokens = {name: config.get(f"{name}_token") for name in ("bos", "eos", "pad", "mask", "sep")}
    return {name: own["content"] if isinstance(own, dict) else own for name, own in tokens.items() if own}


def read_tokenizer(path: Path) -> dict[str, Any]:
    """Its `json`, the text of its `special` tokens by name, and its template's `renderings`."""
    file = path / "tokenizer.json" if path.is_dir() else path
    config_file, template_file = file.with_name("tokenizer_config.json"), file.with_name("chat_template.jinja")
    try:
        text = file.read_text("utf-8-sig")
        config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
        source = template_file.read_text("utf-8-sig") if template_file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = next((each["template"] for each in source if each["name"] == "default"), None)
        special = special_tokens(config)
        if "model" not in json.loads(text):
            raise ValueError("it is no tokenizer.json")
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise RanktraceError(f"cannot read the tokenizer at {path}: {error}") from None
    return {"json": text, "special": special, "renderings": _renderings(source, special) if source else {}}
