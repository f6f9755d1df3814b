"""What `preflight` takes to read a loader, beside a bare loop over it. Run as `reading.py KIND bare|trained`."""

import json
import sys
import time

import torch
from torch.utils.data import DataLoader, default_collate

from benchmarks.text import CHAT_TOKENIZER, paragraphs

BATCHES, WARM_UP = 600, 20


class Timed:
    """A collator that prints how long the batches after the first few took."""

    def __init__(self, collate):
        self.collate, self.count = collate, 0

    def __call__(self, samples):
        self.count += 1
        if self.count == WARM_UP:
            self.began = time.perf_counter(), time.process_time()
        elif self.count == BATCHES:
            cost = {"wall": time.perf_counter() - self.began[0], "cpu": time.process_time() - self.began[1]}
            print(f"\nLOOP {json.dumps(cost | {'steps': BATCHES - WARM_UP})}", file=sys.stderr, flush=True)
        return self.collate(samples)


def table():
    """8 rows of up to 1,024 tokens from a `datasets` table, padded by transformers' collator."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_TOKENIZER)
    ids = tokenizer(" ".join(paragraphs()))["input_ids"]
    rows = [ids[at * 17 :][: 256 + at * 37 % 768] for at in range(8 * BATCHES)]
    data = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    return DataLoader(data, 8, shuffle=True, collate_fn=Timed(transformers.DataCollatorForSeq2Seq(tokenizer)))


def tensors():
    """8 x 2,048 tokens that are only stacked, which is as little as a loader can do."""
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 50_000, (8 * BATCHES, 2048))]
    return DataLoader(rows, 8, shuffle=True, collate_fn=Timed(default_collate))


def main(kind, how):
    loader, model = globals()[kind](), torch.nn.Embedding(50_000, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in loader:
        if how == "trained":
            model(batch["input_ids"]).mean().backward()
            optimizer.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
