"""Turns: mask-misaligned, role-order, role-unknown and role-overwritten."""

import random
from functools import partial

from jinja2 import TemplateError

from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.jobs.tokens.builders import ALL, fit, llama, loader, say
from tests.jobs.tokens.registry import scenario
from tests.jobs.tokens.templates import FAMILIES, IGNORE, TOOL_FAMILIES

HEALTHY_CHAT = (
    "masked-labels label-shift padding-trained stop-token-masked doubled-special-token mask-misaligned "
    "token-out-of-range role-order role-unknown"
)


def with_source(family, chats, encode=b.sft):
    """Samples that carry their conversation beside their tokens."""
    return b.Samples(chats, lambda messages: encode(family, messages) | {"messages": messages})


@scenario(passes=HEALTHY_CHAT + " role-overwritten", each=FAMILIES)
def replies_only(family):
    # Also the look-alikes that come with a family: masked user terminators and the newlines after terminators, BOS
    # before every exchange, stops that are not EOS, and renamed, merged or inserted turns.
    b.fit_chat(family, with_source(family, [b.chat(i, 1 + (i % 4 == 0), system=i % 3 == 0) for i in ALL]))


@scenario(passes=HEALTHY_CHAT + " role-overwritten", each=TOOL_FAMILIES)
def tool_calls(family):
    chats = [b.tool_chat(i, calls=1 + (i == 0)) if i < 4 else b.chat(i) for i in ALL]
    fit(llama(family), loader(with_source(family, chats), b.padder(family), batch_size=2, shuffle=False))


# mask-misaligned


def fit_spans(family, choose, exchanges=1):
    b.fit_chat(family, [b.spans(family, b.chat(i, exchanges), choose) for i in ALL])


@scenario(finds="mask-misaligned", samples=ALL, each=["chatml", "llama3"])
def all_but_the_reply_is_trained(family):
    def invert(row):
        return row | {"labels": [t if label < 0 else IGNORE for t, label in zip(*row.values())]}

    b.fit_chat(family, list(map(invert, b.sft_rows(family))))


@scenario(finds="padding-trained", allows="mask-misaligned")
def inputs_padded_left_and_their_mask_right():
    def collate(rows):
        batch = b.padder("chatml", side="left")(rows)
        is_masked = b.pad(rows)["labels"] < 0
        return batch | {"labels": batch["input_ids"].masked_fill(is_masked, IGNORE)}

    rows = [b.sft("chatml", b.chat(i, 1 + i % 3)) for i in ALL]
    b.fit(b.llama("chatml"), b.loader(rows, collate, shuffle=False))


@scenario(finds="mask-misaligned", samples=[0, 2, 5], each=["chatml", "llama2"])
def only_the_first_prompt_is_masked(family):
    def choose(turns):
        return [(b.replies(turns)[0].start, turns[-1].terminator + 1)]

    b.fit_chat(family, [b.spans(family, b.chat(i, 2 if i in (0, 2, 5) else 1), choose) for i in ALL])


@scenario(finds="mask-misaligned", samples=[1, 3], each=["llama3", "qwen"])
def tool_results_are_trained(family):
    def choose(turns):
        return [(turn.start, turn.terminator + 1) for turn in turns if turn.role in ("assistant", "tool")]

    chats = [b.tool_chat(i) if i in (1, 3) else b.chat(i) for i in ALL]
    fit(llama(family), loader([b.spans(family, c, choose) for c in chats], b.padder(family), shuffle=False))


@scenario(finds="mask-misaligned", samples=ALL, each=["gemma", "mistral"])
def span_starts_late(family):
    # The prompt was measured with one BOS more than the row has.
    fit_spans(family, lambda turns: [(turn.start + 1, turn.terminator + 1) for turn in b.replies(turns)])


@scenario(finds="mask-misaligned", samples=ALL)
def span_starts_inside_the_question():
    fit_spans("phi", lambda turns: [(turns[0].end - 3, turns[1].terminator + 1)])


@scenario(finds="mask-misaligned", samples=ALL)
def mask_is_inverted():
    fit_spans("llama3", lambda turns: [(turns[0].start, turns[0].terminator + 1)])


@scenario(finds="mask-misaligned", samples=ALL)
def prompt_length_counted_from_the_left_padding():
    def collate(rows):
        batch = b.padder("gemma", side="left", width=width)(rows)
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE)
        for labels, row in zip(batch["labels"], rows, strict=True):
            labels[: next(k for k, label in enumerate(row["labels"]) if label != IGNORE)] = IGNORE
        return batch

    rows = b.sft_rows("gemma")
    width = max(len(row["input_ids"]) for row in rows) + 7
    fit(llama("gemma"), loader(rows, collate))


@scenario(passes="mask-misaligned stop-token-masked", each=["chatml", "llama2"])
def loss_on_everything(family):
    b.fit_chat(family, [b.whole_chat(family, b.chat(i, 1 + i % 2)) for i in ALL])


@scenario(passes="mask-misaligned stop-token-masked")
def last_reply_only():
    fit_spans("llama3", lambda turns: [(turns[-1].start, turns[-1].terminator + 1)], exchanges=2)


@scenario(passes="mask-misaligned", each=["llama3", "invented"])
def reply_header_is_trained(family):
    fit_spans(family, lambda turns: [(turn.header, turn.terminator + 1) for turn in b.replies(turns)])


@scenario(passes="mask-misaligned")
def empty_reasoning_block_is_masked():
    skip = len(templates.tokenizer_for("qwen")("<think>\n\n</think>\n\nThe")["input_ids"]) - 1
    fit_spans("qwen", lambda turns: [(turns[-1].start + skip, turns[-1].terminator + 1)])


@scenario(passes=HEALTHY_CHAT)
def reasoning_is_trained():
    chats = [[b.chat(i)[0], say("assistant", b.answer(i), reasoning_content=f"Recall {i}.")] for i in ALL]
    b.fit_chat("qwen", with_source("qwen", chats))


@scenario(passes=HEALTHY_CHAT.removesuffix(" role-unknown"), each=["chatml", "llama2"])
def left_padded_chat(family):
    b.fit_chat(family, b.sft_rows(family), side="left")


# role-order


def repeating(role, bad):
    chats = [b.chat(i) for i in ALL]
    for i in bad:
        chats[i].insert(1, say(role, "One more thing."))
    return chats


@scenario(finds="role-order", samples=[2, 6], each=["user", "assistant"])
def repeated_turn_of(role):
    b.fit_chat("chatml", [b.sft("chatml", c) for c in repeating(role, (2, 6))])


@scenario(finds="role-order", samples=[3])
def repeated_turn_inside_a_pack():
    fit(llama("llama3"), loader([b.sft("llama3", c) for c in repeating("user", [3])], b.flatten))


@scenario(finds="role-order", allows="crash", samples=[5], raises=TemplateError)
def template_refuses_a_repeated_turn():
    fit(llama("gemma"), loader(with_source("gemma", repeating("user", [5])), b.padder("gemma"), shuffle=False))


@scenario(finds="role-order", samples=[1, 4])
def no_reply():
    b.fit_chat("llama3", [b.whole_chat("llama3", b.chat(i)[: 1 if i in (1, 4) else 2]) for i in ALL])


@scenario(passes="role-order")
def several_system_turns():
    chats = [[say("system", "Be kind."), *b.chat(i, system=True)] for i in ALL]
    b.fit_chat("phi", with_source("phi", chats))


def greeted(i):
    return [say("assistant", "Hello!"), *b.chat(i)]


@scenario(passes="role-order")
def opening_greeting():
    b.fit_chat("chatml", with_source("chatml", map(greeted, ALL)))


@scenario(passes="role-order role-overwritten", each=["right", "left"])
def long_chat_truncated_on_the(side):
    # The cut falls in a question of sample 5, and every reply that is left is whole.
    def encode(family, messages):
        row = b.sft(family, messages)
        return b.cut(row, end=32) if side == "right" else b.cut(row, start=-32)

    chats = [b.chat(i) for i in range(12)]
    follow_up = b.long_prompt(12)
    chats[5] = chats[5] + follow_up
    b.fit_chat("mistral", with_source("mistral", chats, encode))


@scenario(passes="role-order", each=["positions", "bos"])
def greeting_follows_a_reply_in_a_pack_marked_by(mark):
    collate = partial(b.flatten, marks=("position_ids",) if mark == "positions" else ())
    fit(llama("llama3"), loader([b.sft("llama3", greeted(i)) for i in ALL], collate))


# role-unknown

SHAREGPT = {"user": "human", "assistant": "gpt"}


def renamed(i, names=SHAREGPT):
    return [say(names.get(m["role"], m["role"]), m["content"]) for m in b.chat(i)]


@scenario(finds="role-unknown", samples=ALL, each=["chatml", "phi"])
def human_and_gpt_rendered_literally(family):
    b.fit_chat(family, [b.whole_chat(family, renamed(i)) for i in ALL])


@scenario(finds="role-unknown", samples=[2, 3])
def unknown_roles_leave_no_target():
    b.fit_chat("llama3", [b.sft("llama3", renamed(i) if i in (2, 3) else b.chat(i)) for i in ALL])


@scenario(finds="role-unknown", samples=[6])
def misspelt_role_between_two_replies():
    # Without the misspelt turn the replies would be neighbours, which is not a second fault.
    chats = [b.chat(i, 2 if i == 6 else 1) for i in ALL]
    chats[6][2]["role"] = "usr"
    b.fit_chat("chatml", [b.sft("chatml", c) for c in chats])


@scenario(finds="role-unknown", samples=[4])
def template_drops_an_unknown_role():
    # Only the source shows it: the tokens hold a system turn and a reply.
    b.fit_chat("qwen", with_source("qwen", [renamed(i, {"user": "human"} if i == 4 else {}) for i in ALL]))


@scenario(passes="role-unknown role-order role-overwritten")
def sharegpt_roles_are_mapped():
    roles = {name: role for role, name in SHAREGPT.items()}

    def prepare(record):
        return record | b.sft("chatml", [say(roles[m["from"]], m["value"]) for m in record["conversations"]])

    records = [{"conversations": [{"from": m["role"], "value": m["content"]} for m in renamed(i)]} for i in ALL]
    b.fit_chat("chatml", b.Samples(records, prepare))


# role-overwritten


def two_roles(messages):
    """Anything that is not the user becomes the assistant. A system turn then passes for a greeting."""
    return [say("user" if m["role"] == "user" else "assistant", m["content"]) for m in messages]


@scenario(finds="role-overwritten", samples=[0, 5])
def system_turn_rendered_as_a_reply():
    chats = [b.chat(i, system=i in (0, 5)) for i in ALL]
    b.fit_chat("chatml", with_source("chatml", chats, lambda family, messages: b.sft(family, two_roles(messages))))


@scenario(finds="role-overwritten", samples=[3, 4])
def roles_rewritten_in_place_between_epochs():
    def prepare(messages):
        row = b.sft("phi", messages)
        messages[:] = two_roles(messages)
        return row

    b.fit_chat("phi", b.Samples([b.chat(i, system=i in (3, 4)) for i in ALL], prepare), epochs=2)


@scenario(passes="role-overwritten role-order")
def job_inserts_a_system_turn():
    def encode(family, messages):
        return b.sft(family, [say("system", "Be brief."), *messages])

    b.fit_chat("llama3", with_source("llama3", map(b.chat, ALL), encode))


@scenario(passes="role-overwritten sample-mutated")
def later_exchanges_dropped_at_random():
    def encode(family, messages):
        return b.sft(family, messages[: random.choice((2, 4))])

    b.fit_chat("mistral", with_source("mistral", [b.chat(i, 2) for i in ALL], encode), epochs=2)


@scenario(passes="role-order")
def two_datasets_share_indices():
    # One process's form of ranks with their own datasets: index 0 is another conversation in each.
    model = llama("mistral")
    for chats in ([b.chat(i) for i in ALL], [b.chat(i + b.N, system=True) for i in ALL]):
        fit(model, loader(with_source("mistral", chats), b.padder("mistral")))
