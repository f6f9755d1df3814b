"""Several samples in one row: pack-boundary, empty-pack, and masked-labels inside packs."""

from functools import partial

import torch
import transformers

from tests.jobs.tokens import builders as b
from tests.jobs.tokens.builders import ALL, fit, llama, loader
from tests.jobs.tokens.registry import scenario
from tests.jobs.tokens.templates import IGNORE

WIDTH = 44
FILL = {"input_ids": b.PAD, "labels": IGNORE, "position_ids": 0, "segment_ids": 0, "attention_mask": 0}


def packs():
    """A dataset whose samples are packs of three documents."""
    return [b.pack([b.whole(b.document(3 * i + k)) for k in range(3)]) for i in ALL]


def pad_packs(rows, marks=("position_ids", "segment_ids")):
    # Some trainers number the segments in the attention mask.
    rows = [row | {"attention_mask": row["segment_ids"]} for row in rows]
    return {key: b.stack([row[key] for row in rows], FILL[key], width=WIDTH) for key in ("input_ids", "labels", *marks)}


def step(model, batch):
    return b.loss_on_next(model(batch["input_ids"]), batch["labels"])


def fit_packs(data, collate, **options):
    fit(b.TinyLM(), loader(data, collate, **options), step)


def fit_flat(edit):
    """Train on padding-free rows whose cu_seqlens pass through `edit`."""

    def collate(rows):
        batch = b.flatten(rows, marks=("position_ids", "cu_seqlens"))
        return batch | {"cu_seqlens": torch.tensor(edit(batch["cu_seqlens"].tolist()), dtype=torch.int32)}

    fit_packs(b.documents(12), collate)


# Healthy packs


@scenario(passes="masked-labels empty-pack", each=["position_ids", "cu_seqlens", "segment_ids"])
def padding_free_rows_with(mark):
    fit_packs(b.documents(12), partial(b.flatten, marks=(mark,)))


@scenario(passes="pack-boundary empty-pack masked-labels role-order stop-token-masked mask-misaligned")
def chats_flattened_by_transformers():
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    fit(llama("chatml"), loader(b.sft_rows("chatml"), collate))


@scenario(passes="pack-boundary empty-pack masked-labels padding-trained")
def packs_with_a_padded_tail():
    fit_packs(packs(), pad_packs)


@scenario(passes="empty-pack masked-labels")
def padded_tail_shown_only_by_zero_positions():
    # The tail looks like a run of one-token segments.
    fit_packs(packs(), partial(pad_packs, marks=("position_ids",)))


@scenario(passes="pack-boundary empty-pack masked-labels")
def padded_tail_is_a_segment_of_its_own():
    def collate(rows):
        tail = 64 - sum(len(row["input_ids"]) for row in rows)
        return b.flatten([*rows, b.untrained(b.whole([b.PAD] * tail))], marks=("position_ids", "cu_seqlens"))

    fit_packs(b.documents(12), collate)


@scenario(passes="pack-boundary empty-pack")
def cu_seqlens_padded_to_a_fixed_size():
    fit_flat(lambda ends: ends + ends[-1:] * 3)


@scenario(passes="pack-boundary padding-trained masked-labels")
def mask_holds_1_2_3():
    fit_packs(packs(), partial(pad_packs, marks=("attention_mask", "position_ids")))


@scenario(passes="masked-labels")
def pretraining_rows_cross_documents():
    stream = [token for i in range(24) for token in b.document(i)]
    rows = [b.whole(stream[k : k + 32]) | {"position_ids": list(range(32))} for k in range(0, 256, 32)]
    fit(llama(), loader(rows, transformers.default_data_collator))


@scenario(passes="pack-boundary empty-pack")
def one_token_segments():
    # Documents of 11 tokens wrap around rows of 23, which leaves a lone BOS ending the first row and a lone EOS
    # starting the last.
    stream = [(i, token) for i in range(24) for token in b.document(i, 11)]
    rows = []
    for start in range(0, 11 * 23, 23):
        window = stream[start : start + 23]
        owners = dict.fromkeys(i for i, _ in window)
        rows.append(b.pack([b.whole([token for i, token in window if i == owner]) for owner in owners]))
    keys = ("input_ids", "labels", "position_ids", "segment_ids")
    fit_packs([{key: torch.tensor(row[key]) for key in keys} for row in rows], None)


# masked-labels


@scenario(finds="masked-labels", samples=[5])
def tuples_of_lists_are_joined():
    rows = [b.untrained(row) if i == 5 else row for i, row in enumerate(b.documents())]
    pairs = [(row["input_ids"], row["labels"]) for row in rows]
    fit_packs(pairs, lambda own: b.flatten([{"input_ids": ids, "labels": labels} for ids, labels in own]))


@scenario(finds="masked-labels")
def joined_samples_are_made_by_the_collator():
    rows = [b.untrained(row) if i == 5 else row for i, row in enumerate(b.documents())]
    fit_packs(list(ALL), lambda own: b.flatten([rows[i] for i in own]))


@scenario(finds="masked-labels", samples=[5], each=["position_ids", "cu_seqlens", "segment_ids"])
def segment_without_target_among(mark):
    rows = [b.untrained(b.completion(i)) if i == 5 else b.completion(i) for i in range(12)]
    fit_packs(rows, partial(b.flatten, marks=(mark,)))


@scenario(finds="masked-labels", samples=[2])
def pack_without_target():
    rows = packs()
    rows[2] = b.untrained(rows[2])
    fit_packs(rows, pad_packs)


# pack-boundary


@scenario(finds="pack-boundary")
def cu_seqlens_off_by_one():
    fit_flat(lambda ends: [0, *(end - 1 for end in ends[1:-1]), ends[-1]])


@scenario(finds="pack-boundary")
def cu_seqlens_cut_replies_from_their_terminators():
    def collate(rows):
        batch = b.flatten(rows, marks=("position_ids", "cu_seqlens"))
        batch["cu_seqlens"][1:-1] -= 3
        return batch

    fit(b.llama("chatml"), loader(b.sft_rows("chatml"), collate), lambda model, batch: model(**batch).loss)


@scenario(finds="pack-boundary")
def cu_seqlens_miss_a_boundary():
    fit_flat(lambda ends: ends[:2] + ends[3:])


@scenario(finds="pack-boundary", samples=[1, 6], each=["segment_ids", "attention_mask"])
def positions_do_not_restart_with(mark):
    rows = packs()
    for i in (1, 6):
        rows[i]["position_ids"] = list(range(len(rows[i]["input_ids"])))
    fit_packs(rows, partial(pad_packs, marks=("position_ids", mark)))


@scenario(finds="pack-boundary", allows="answer-truncated")
def pack_overflows_its_row():
    def collate(rows):
        batch = b.flatten(rows, marks=("position_ids", "cu_seqlens"))
        return {key: value if key == "cu_seqlens" else value[:, :44] for key, value in batch.items()}

    fit_packs([b.whole(b.document(i, 12 + i % 2)) for i in range(12)], collate)


# empty-pack


@scenario(finds="empty-pack", samples=[3])
def pack_of_padding_alone():
    rows = packs()
    rows[3] = b.pack([])
    fit_packs(rows, partial(pad_packs, marks=("attention_mask", "position_ids")))


@scenario(finds="empty-pack")
def empty_segment_in_cu_seqlens():
    rows = b.documents(12)
    rows[5] = b.whole([])
    fit_packs(rows, partial(b.flatten, marks=("position_ids", "cu_seqlens")), shuffle=False)


@scenario(finds="empty-pack")
def batch_without_tokens():
    rows = packs()
    rows[4] = b.pack([])

    def collate(rows):
        return {key: torch.tensor([rows[0][key]], dtype=torch.long) for key in ("input_ids", "labels", "position_ids")}

    fit_packs(rows, collate, batch_size=1)
