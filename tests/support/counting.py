"""A language model that learns to count within a few steps, a regression, and one loop for both."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, PROMPT = 48, 24, 4


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(VOCAB, 32), nn.Linear(32, VOCAB)

    def forward(self, tokens):
        return self.head(self.embed(tokens))


def counting(count, noisy=()):
    """Each row counts up, and the first VOCAB of them from different tokens."""
    generator = torch.Generator().manual_seed(0)
    ids = (torch.arange(count)[:, None] * 13 + torch.arange(WIDTH)) % VOCAB
    for row in noisy:
        ids[row] = torch.randint(VOCAB, (WIDTH,), generator=generator)
    return [{"input_ids": own, "labels": own.masked_fill(torch.arange(WIDTH) < PROMPT, -100)} for own in ids]


def regression(count):
    torch.manual_seed(0)
    return [{"x": x, "y": x.sum() + 0.1 * torch.randn(())} for x in torch.randn(count, 4)]


def next_token_loss(model, batch, **options):
    logits = model(batch["input_ids"])[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten(), **options)


def fit(model, batches, loss_of, accumulate=1, rate=0.05, scaler=None, compiled=False, then=lambda model: None):
    """`scaler` is the first factor of a `GradScaler`, and `then` runs between the backward passes and the step."""
    optimizer = torch.optim.Adam(model.parameters(), rate)
    scaling = torch.amp.GradScaler("cpu", scaler or 1.0, enabled=scaler is not None)
    forward = torch.compile(model, backend="aot_eager") if compiled else model
    for number, batch in enumerate(batches, 1):
        scaling.scale(loss_of(forward, batch) / accumulate).backward()
        if number % accumulate == 0:
            then(model)
            scaling.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaling.step(optimizer)
            scaling.update()
            optimizer.zero_grad()
