"""Images and speech beside tokens, and rows with no batch dimension."""

import torch
import torch.nn.functional as F
import transformers

from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.jobs.tokens.builders import ALL, BOS, EOS, VOCAB, fit, loader
from tests.jobs.tokens.registry import scenario
from tests.jobs.tokens.templates import IGNORE

IMAGE, PATCHES = VOCAB - 1, 16
SIZES = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 2, "num_attention_heads": 1}

# media-placeholders


def captions(masks=True, limit=None, long=()):
    """Each row has some words, an image and a caption."""
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=2, **SIZES)
    text = transformers.LlamaConfig(vocab_size=VOCAB, **SIZES)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE)

    def row(i):
        words = [token % 200 + 10 for token in b.document(i, 30 if i in long else 5 + i % 3)[1:-1]]
        ids = [BOS, *words, *[IMAGE] * PATCHES, *words[:3], 9, 8, EOS][:limit]
        return {"input_ids": ids, "labels": [IGNORE if masks and token == IMAGE else token for token in ids]}

    def collate(rows):
        return b.pad(rows) | {"pixel_values": torch.ones(len(rows), 3, 8, 8)}

    fit(transformers.LlavaForConditionalGeneration(config), loader(map(row, ALL), collate, shuffle=False))


@scenario(passes="media-placeholders")
def placeholders_are_masked():
    captions()


@scenario(finds="media-placeholders", samples=ALL)
def placeholders_are_trained():
    captions(masks=False)


@scenario(finds="media-placeholders crash", samples=[6], raises=ValueError)
def limit_cuts_through_an_image():
    captions(limit=36, long=[6])


# An encoder that is given no tokens


def transcribe(edit=lambda labels: labels, padding=IGNORE):
    tokenizer = templates.pretrained(templates.GPT2)
    start, end = tokenizer.convert_tokens_to_ids("~"), tokenizer.eos_token_id
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 1, "decoder_attention_heads": 1}
    sizes |= {"d_model": 4, "encoder_ffn_dim": 4, "decoder_ffn_dim": 4, "max_source_positions": 4, "num_mel_bins": 2}
    ids = {"decoder_start_token_id": start, "bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    config = transformers.WhisperConfig(vocab_size=len(tokenizer), **sizes, **ids)
    model = transformers.WhisperForConditionalGeneration(config)
    clips = [(torch.randn(2, 8), edit(b.gpt2_ids(b.answer(i) + " Yes." * (i % 4)))) for i in ALL]

    def collate(rows):
        sounds, labels = zip(*rows)
        return {"input_features": torch.stack(sounds), "labels": b.stack(labels, padding)}

    fit(model, loader(clips, collate, shuffle=False))


@scenario(passes="stop-token-masked doubled-special-token masked-labels label-shift")
def speech():
    transcribe()


@scenario(finds="stop-token-masked")
def speech_lacks_its_end():
    transcribe(lambda labels: labels[:-1])


@scenario(finds="doubled-special-token", samples=ALL)
def speech_starts_twice():
    transcribe(lambda labels: [templates.pretrained(templates.GPT2).convert_tokens_to_ids("~"), *labels])


@scenario(finds="padding-trained")
def speech_padding_is_trained():
    transcribe(padding=templates.pretrained(templates.GPT2).eos_token_id)


# Flat rows


def flat(shifts_again):
    rows = [torch.tensor(b.document(i, 41)) for i in ALL]

    def step(model, batch):
        logits, labels = model(batch[0]["input"]), batch[1]
        return F.cross_entropy(logits[:-1], labels[1:]) if shifts_again else F.cross_entropy(logits, labels)

    fit(b.TinyLM(), loader([({"input": row[:-1]}, row[1:]) for row in rows], batch_size=None), step)


@scenario(passes="label-shift")
def flat_row():
    flat(shifts_again=False)


@scenario(finds="label-shift")
def flat_row_is_shifted_twice():
    flat(shifts_again=True)
