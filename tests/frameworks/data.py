"""A file of 48 chats, healthy or with one mistake, and the lines that hold the mistake."""

import json

ROWS = 48
ODD_LINES = [4, 11, 20, 23, 38, 45]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TOWNS = ["Oslo", "Lima", "Kyoto", "Perth", "Quito", "Turin", "Accra", "Hanoi"]
_GOODS = ["copper", "barley", "linen", "amber", "salt", "timber"]


def _turns(line, mistake):
    town, good = _TOWNS[line % 8], _GOODS[(line - 1) // 8]
    question = f"How much {good} left {town} on day {line}?" + " Be exact." * (line % 3)
    answer = f"{town} sent {7 * line} sacks of {good}" + ", as the ledger shows" * (line % 4) + "."
    if line in ODD_LINES and mistake == "empty":
        answer = ""
    if line in ODD_LINES and mistake == "long-question":
        question += " Count every sack, and then count them all again." * 14
    if line in ODD_LINES and mistake == "long-answer":
        answer += " Each sack was weighed at the gate and at the dock." * 14
    turns = [("user", question), ("assistant", answer)]
    if line in ODD_LINES and mistake == "asks-twice":
        turns.insert(1, ("user", f"And is the ledger of {town} for day {line} right?"))
    return turns


def write_chats(path, mistake):
    rows = (_turns(line, mistake) for line in range(1, ROWS + 1))
    chats = ({"messages": [{"role": role, "content": text} for role, text in turns]} for turns in rows)
    path.write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))


def write_instructions(path, mistake):
    rows = (_turns(line, mistake) for line in range(1, ROWS + 1))
    records = ({"instruction": turns[0][1], "input": "", "output": turns[-1][1]} for turns in rows)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
