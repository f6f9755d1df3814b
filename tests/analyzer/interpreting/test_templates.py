"""Markers are learnt from published chat templates, which TRL ships."""

import re
from pathlib import Path

import pytest
import trl
from transformers.utils.chat_template_utils import render_jinja_template

from ranktrace.format.made_up import render_all
from ranktrace_analyzer.interpreting.templates import learn

ADDED = re.compile(r"<\|[\w.:]+\|>|<｜[^｜]+｜>|</?(?:think|tool_call|tool_response|start_of_turn|end_of_turn)>")


def learnt(name):
    source = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")

    def render(turns, **options):
        return render_jinja_template([turns], chat_template=source, bos_token="<s>", eos_token="</s>", **options)[0][0]

    return learn(render_all(render), [*ADDED.findall(source), "<s>", "</s>"], "<s>")


@pytest.mark.parametrize(
    ("name", "user", "assistant", "terminator"),
    [
        ("qwen3", "<|im_start|>user", "<|im_start|>assistant", "<|im_end|>"),
        (
            "llama3_1",
            "<|start_header_id|>user<|end_header_id|>",
            "<|start_header_id|>assistant<|end_header_id|>",
            "<|eot_id|>",
        ),
        ("gemma3", "<start_of_turn>user", "<start_of_turn>model", "<end_of_turn>"),
        ("phi3", "<|user|>", "<|assistant|>", "<|end|>"),
        ("deepseekv3", "<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"),
        ("glm4moe", "<|user|>", "<|assistant|>", ""),
        ("gptoss", "<|start|>user<|message|>", "<|start|>assistant<|channel|>final<|message|>", "<|end|>"),
    ],
)
def test_headers_and_terminator(name, user, assistant, terminator):
    template = learnt(name)
    assert [(role, text.strip()) for role, text in template.headers[:2]] == [("user", user), ("assistant", assistant)]
    assert template.terminator == terminator


def test_a_role_that_is_copied_into_a_longer_word_is_foreign():
    def render(turns, add_generation_prompt):
        return "".join(f"<|{turn['role']}_says|>{turn['content']}<|done|>" for turn in turns)

    template = learn(render_all(render), ["<|user_says|>", "<|assistant_says|>", "<|done|>"], None)
    assert dict(template.foreign)["human"] == "<|human_says|>"


def test_a_templates_prose_is_no_part_of_a_header():
    assert dict(learnt("cohere2").headers)["system"] == "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>"
