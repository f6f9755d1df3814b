"""What a transformers model really did with a pack, and with a decoder's labels."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

from tests.support.counting import VOCAB, counting, fit
from tests.support.recorded import faults, reason, record
from tests.support.truth import assert_bundle_agrees, assert_truth

POSITIONS = torch.cat([torch.arange(size) for size in (7, 9, 8)])


def blocks(starts):
    segments = starts.cumsum(0)
    return torch.where((segments[:, None] == segments).tril(), 0.0, torch.finfo(torch.float32).min)[None]


# The fields beside the tokens, those that the model is not given, and the cause.
PACKS = {
    "positions alone": ({}, (), None),
    "blocks": ({"attention_mask": blocks(POSITIONS == 0)}, (), None),
    "ones": ({"attention_mask": torch.ones(24).long()}, (), "a mask that does not part them"),
    "blocks one late": ({"attention_mask": blocks(POSITIONS == 1)}, (), "one token away"),
    "other blocks": ({"attention_mask": blocks(POSITIONS == 4)}, (), "at other places"),
    "positions kept back": ({}, ("position_ids",), "given no `position_ids`"),
}


def trained_on_packs(folder, name, attention, checkpointed=False):
    extra, withheld, _ = PACKS[name]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB, use_cache=False, attn_implementation=attention, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if checkpointed:
        model.gradient_checkpointing_enable()
    rows = [
        {"input_ids": (ids := row["input_ids"]), "labels": ids.masked_fill(POSITIONS == 0, -100)} for row in counting(8)
    ]
    loader = DataLoader([row | extra | {"position_ids": POSITIONS} for row in rows], 2)

    def loss_of(model, batch):
        return model(**{key: value for key, value in batch.items() if key not in withheld}).loss

    return record(folder, lambda: fit(model, loader, loss_of))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", PACKS)
def test_attention_in_packs(name, attention, tmp_path):
    trace, cause = trained_on_packs(tmp_path, name, attention), PACKS[name][2]
    report = trace.check()
    assert_truth(report, ["pack-boundary"] * bool(cause), samples=range(8) if cause else None, passes=["pack-boundary"])
    assert not cause or cause in report.faults[0].message
    assert_bundle_agrees(trace, report, tmp_path / "bundle.zip")


def test_a_checkpoint_hides_a_mask_but_not_that_there_is_none(tmp_path):
    assert "pack-boundary" in faults(trained_on_packs(tmp_path / "ones", "ones", "sdpa", True))
    hidden = trained_on_packs(tmp_path / "late", "blocks one late", "sdpa", True)
    assert reason(hidden, "pack-boundary").endswith("its attention was not seen")


@pytest.mark.parametrize(
    "lags, shifts, says", [(True, False, None), (False, True, None), (True, True, "twice"), (False, False, "copy")]
)
def test_an_encoder_decoder_shifts_once(lags, shifts, says, tmp_path):
    sizes = {"d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1}
    pairs = zip(counting(16), counting(32, noisy=range(32))[16:])
    rows = [{"input_ids": source["input_ids"], "labels": target["input_ids"][:20]} for source, target in pairs]

    def loss_of(model, batch):
        labels = batch["labels"]
        inputs = model.prepare_decoder_input_ids_from_labels(labels) if lags else labels
        logits = model(input_ids=batch["input_ids"], decoder_input_ids=inputs).logits
        logits, labels = (logits[:, :-1], labels[:, 1:]) if shifts else (logits, labels)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def job():
        config = transformers.T5Config(vocab_size=VOCAB, decoder_start_token_id=0, eos_token_id=None, **sizes)
        fit(transformers.T5ForConditionalGeneration(config), DataLoader(rows, 4), loss_of)

    report = record(tmp_path, job).check(select="label-shift")
    assert_truth(report, ["label-shift"] * bool(says), passes=["label-shift"])
    assert not says or says in report.faults[0].message


@pytest.mark.parametrize("pauses", [False, True])
def test_the_two_sentences_of_a_sample_and_positions_that_pause_are_no_packs(pauses, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=VOCAB, **sizes))
    places = torch.arange(24)
    marks = {"position_ids": places - (places > 9).long()} if pauses else {"segment_ids": (places > 9).long()}
    rows = [{"input_ids": row["input_ids"], "label": number % 2, **marks} for number, row in enumerate(counting(8))]

    def loss_of(model, batch):
        return model(batch["input_ids"], token_type_ids=batch.get("segment_ids"), labels=batch["label"]).loss

    trace = record(tmp_path, lambda: fit(model, DataLoader(rows, 2), loss_of))
    assert not trace.run.events("attention") and reason(trace, "pack-boundary").startswith("skipped")
