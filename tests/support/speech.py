"""A tiny recogniser that is trained with CTC."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests.jobs.tokens.builders import fit


def transcribe(short, frames=3, phones=(1, 2, 2), flat=False, **options):
    """Of 40 utterances, the `short` ones have these frames and phones."""
    torch.manual_seed(0)
    rows = [
        (torch.randn(frames, 6), torch.tensor(phones))
        if at in short
        else (torch.randn(12, 6), torch.randint(1, 5, (4,)))
        for at in range(40)
    ]

    def collate(rows):
        audio, texts = zip(*rows)
        targets = torch.cat(texts) if flat else pad_sequence(texts, batch_first=True)
        lengths = (torch.tensor([len(each) for each in column]) for column in (audio, texts))
        return pad_sequence(audio, batch_first=True), targets, *lengths

    def step(model, batch):
        return nn.CTCLoss(**options)(model(batch[0]).log_softmax(2).transpose(0, 1), *batch[1:])

    model = nn.Linear(6, 5)
    fit(model, DataLoader(rows, 4, shuffle=True, collate_fn=collate), step)
    return model
