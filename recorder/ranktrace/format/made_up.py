"""The made-up conversations that a chat template is asked to render. The analyzer learns role markers from them."""

import contextlib
from collections.abc import Callable
from typing import Any

WORD = "Zq{}Zq"
CONVERSATIONS = {
    "exchanges": ["user", "assistant", "user", "assistant"],
    "system": ["system", "user", "assistant"],
    "tools": ["user", "call", "tool", "assistant"],
    "copied": ["user", "assistant", WORD.format("role"), "assistant"],
    "prompt": ["user"],  # with the generation prompt
}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": WORD.format("call"), "arguments": {}}}


def words_of(conversation: str) -> list[str]:
    """The one word that each turn holds."""
    return [WORD.format("call" if role == "call" else at) for at, role in enumerate(CONVERSATIONS[conversation])]


def _turn(role: str, word: str, in_parts: bool) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": role, "content": word}
    if role == "call":
        turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    elif role == "tool":
        turn |= {"tool_call_id": _CALL["id"], "name": "tool"}
    return turn | {"content": [{"type": "text", "text": turn["content"]}]} if in_parts else turn


def render_all(render: Callable[..., str]) -> dict[str, str]:
    for in_parts in (False, True):  # a processor's template may take only lists of parts
        texts = {}
        for name, roles in CONVERSATIONS.items():
            with contextlib.suppress(Exception):  # templates raise on roles that they do not support
                turns = [_turn(*turn, in_parts) for turn in zip(roles, words_of(name))]
                texts[name] = str(render(turns, add_generation_prompt=name == "prompt"))
        if all(word in texts.get("exchanges", "") for word in words_of("exchanges")):
            return texts
    return {}
