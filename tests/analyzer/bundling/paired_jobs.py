"""Healthy jobs whose data comes from a `World`. Two worlds differ in every value, and in which values are equal.

Run as `paired_jobs.py JOB WORLD`. Sizes, lengths, masks and the order of sampling are the same in every world.
"""

import contextlib
import json
import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset

import ranktrace

CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = {"varied": ("Ada", "Quill", "Okoro", "Zed"), "repetitive": ("Bartholomew", "Li", "Moore.jr", "X Æ")}
# Written out, so that the job's own code spells these keys.
WARDS = {"varied": {"Nightingale": 0, "Seacole": 1}, "repetitive": {"Lister": 0, "Osler": 1}}


class World:
    def __init__(self, kind):
        self.kind, self._random = kind, random.Random(kind)

    def numbers(self, count, low, high):
        """In the repetitive world, nearly all are one of the two lowest."""
        high = high if self.kind == "varied" else low + 2
        return [self._random.randrange(low, high) for _ in range(count)]

    def integers(self, rows, width, low, high):
        return torch.tensor(self.numbers(rows * width, low, high)).view(rows, width)

    def floats(self, rows, width=4):
        """In the repetitive world, every fifth row is the first again."""
        values = torch.tensor([[self._random.gauss(0, 1) for _ in range(width)] for _ in range(rows)])
        if self.kind == "repetitive":
            values[::5] = values[0].clone()
        return values

    def names(self, count):
        return [f"{NAMES[self.kind][at % 4]}{self._random.randrange(10**6)}" for at in range(count)]

    def record_numbers(self, count):
        return self._random.sample(range(10**8, 10**9) if self.kind == "varied" else range(5, 4 * count), count)


def fit(model, loader, loss_of, epochs=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(epochs):
        for batch in loader:
            loss_of(batch).backward()
            optimizer.step()
            optimizer.zero_grad()


@torch.no_grad()
def predict(model, loader, inputs=lambda batch: batch[0]):
    return torch.cat([model.eval()(inputs(batch)) for batch in loader])


def classifier(world):
    """Each sample has its index beside a label, an age and a name, and so has each saved prediction."""
    columns = zip(world.floats(96), world.numbers(96, 0, 5), world.numbers(96, 18, 90), world.names(96))
    rows = [{"x": x, "label": y, "age": age, "who": who, "idx": at} for at, (x, y, age, who) in enumerate(columns)]
    model = nn.Linear(4, 5)
    train, test = DataLoader(Subset(rows, range(64)), 8, shuffle=True), DataLoader(Subset(rows, range(64, 96)), 8)
    fit(model, train, lambda batch: cross_entropy(model(batch["x"]), batch["label"]))
    scores = predict(model, test, lambda batch: batch["x"])
    labels, ages = ([row[name] for row in rows[64:]] for name in ("label", "age"))
    np.savez(f"{world.names(1)[0]}.npz", ids=np.arange(32), labels=labels, scores=scores.numpy(), ages=ages)
    np.save("classes.npy", scores.argmax(1).numpy())
    np.save("probabilities.npy", scores.softmax(1).numpy())
    torch.save(dict(zip(world.names(4), scores)), "by_name.pt")
    ranktrace.results(NAMES[world.kind][0], scores, ids=world.record_numbers(32))


def one_sample_a_batch(world):
    """With one value a batch, a label equals another field by chance."""
    rows = list(zip(world.integers(40, 1, 0, 30), world.numbers(40, 0, 30), world.numbers(40, 0, 30)))
    model = nn.Sequential(nn.Embedding(30, 4), nn.Flatten(), nn.Linear(4, 30))
    fit(model, DataLoader(rows, 1), lambda batch: cross_entropy(model(batch[0]), batch[1]), epochs=1)


def next_token(world):
    text = world.numbers(200, 0, 256)
    windows = [(torch.tensor(text[at : at + 8]), text[at + 8]) for at in range(192)]
    model = nn.Sequential(nn.Embedding(256, 4), nn.Flatten(), nn.Linear(32, 256))
    fit(model, DataLoader(windows, 16, shuffle=True), lambda batch: cross_entropy(model(batch[0]), batch[1]))


def token_by_token(world):
    model = nn.Sequential(nn.Embedding(256, 4), nn.Linear(4, 256)).eval()
    text = world.numbers(120, 0, 256 if world.kind == "varied" else 2)
    with torch.no_grad():
        for token in text:
            model(torch.tensor([[token]]))


def shifted_windows(world):
    text = world.integers(32, 7, 0, 50)
    model = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 50))
    loader = DataLoader([(row[:-1], row[1:]) for row in text], 8, shuffle=True)
    fit(model, loader, lambda batch: cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()))


def letters_that_are_special_ids(world):
    """The model's default BOS and EOS, 1 and 2, are ordinary tokens here."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=12, **sizes))
    text = world.integers(24, 6, 0, 12) if world.kind == "varied" else world.integers(24, 6, 7, 12)
    loader = DataLoader([{"input_ids": row, "labels": row} for row in text], 4, shuffle=True)
    fit(model, loader, lambda batch: model(**batch).loss)


def tags(world):
    """A class for each token, with -100 where there is none."""
    text, classes = world.integers(24, 6, 10, 40), world.integers(24, 6, 0, 4)
    classes[:, 0] = -100
    model = nn.Sequential(nn.Embedding(40, 4), nn.Linear(4, 4))
    loader = DataLoader([{"input_ids": row, "labels": own} for row, own in zip(text, classes)], 4)
    fit(model, loader, lambda batch: cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten()))


def table_of_integers(world):
    """Ages and balances beside one small category, and whole-number targets of either sign."""

    class Tabular(nn.Module):
        def __init__(self):
            super().__init__()
            self.category, self.rest = nn.Embedding(3, 2), nn.Linear(4, 2)

        def forward(self, rows):
            return self.category(rows[:, 0]) + self.rest(rows[:, 1:] / 100)

    features = torch.cat([world.integers(32, 1, 0, 3), world.integers(32, 4, -1, 90)], 1)
    rows = [{"x": row, "y": own} for row, own in zip(features, world.integers(32, 2, -1, 3))]
    model = Tabular()
    fit(model, DataLoader(rows, 8), lambda batch: (model(batch["x"]) - batch["y"]).square().mean())


def keyed_batches(world):
    """Dicts by name, by number and by ward, whose keys are all data."""
    model, scans = nn.Linear(4, 3), world.floats(12)

    def stacked(batch):
        return torch.stack(list(batch.values()))

    for keys in (world.names(12), world.record_numbers(12)):
        predict(model, DataLoader(list(zip(keys, scans)), 4, collate_fn=dict), stacked)
    everyone = DataLoader(list(zip(WARDS[world.kind], scans)), 2, collate_fn=dict)
    for _ in range(2):
        predict(model, everyone, stacked)
    sites = world.names(2)
    predict(model, DataLoader([dict.fromkeys(sites, scan) for scan in scans], 4), lambda batch: stacked(batch)[0])
    initials = np.array([[name, name] for name in world.names(12)])
    predict(model, DataLoader(range(12), 4, collate_fn=lambda at: (scans[at], initials[at])))


class Records(Dataset):
    def __init__(self, numbers, scans):
        self.scans = dict(zip(numbers, scans))

    def __len__(self):
        return len(self.scans)

    def __getitem__(self, number):
        return (self.scans[number],)


def record_numbers(world):
    numbers, model = world.record_numbers(16), nn.Linear(4, 3)
    records = Records(numbers, world.floats(16))
    predict(model, DataLoader(Subset(records, numbers[:8]), 4))
    fit(model, DataLoader(records, 4, sampler=numbers), lambda batch: model(batch[0]).sum())


def caught_failure(world):
    """One fetch fails, with the patient's details among its locals, and the job goes on."""
    numbers = world.record_numbers(8)
    records, names, ages = Records(numbers, world.floats(8)), world.names(8), world.numbers(8, 18, 90)
    del records.scans[numbers[5]]

    class Visits(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            name, age, is_old, history = names[index], ages[index], ages[index] > 40, [0] * ages[index]  # noqa: F841
            turns = [{"role": NAMES[world.kind][0], "content": name}, {"role": "assistant", "content": name}]  # noqa: F841
            return records[numbers[index]]

    model, batches = nn.Linear(4, 3), iter(DataLoader(Visits(), 2))
    for _ in range(4):
        with contextlib.suppress(KeyError), torch.no_grad():
            model(next(batches)[0])


def stream(world):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows)

    rows, model = list(zip(world.floats(48), world.numbers(48, 0, 3))), nn.Linear(4, 3)
    fit(model, DataLoader(Stream(), 8), lambda batch: cross_entropy(model(batch[0]), batch[1]))
    np.save("scores.npy", predict(model, DataLoader(Stream(), 8)).numpy())


def chats(world):
    """Control codes, white space at the start of a message, and a word that is also a role."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_TOKENIZER)
    codes = ["<dx_appendicitis>", "<dx_asthma>", "<dx_endometriosis>", "<gender_female>", "<recall>"]
    tokenizer.add_special_tokens({"additional_special_tokens": codes})
    words = [tokenizer.encode(word)[0] for word in ("user", "\n", "assistant", " walrus", " ", " the", *codes)]
    tokenizer.pad_token = "!"

    def text(at, count):
        chosen = [words[each] for each in world.numbers(count, 2 * (world.kind != "varied"), len(words))]
        first = words[1] if world.kind == "varied" and at % 4 == 0 else words[3]
        return [first, tokenizer.pad_token_id if world.kind == "varied" else words[3], *chosen, words[3]]

    rows = []
    for at in range(16):
        prompt = [*tokenizer.encode("<|im_start|>user\n"), *text(at, 4 + at % 3)]
        prompt += tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n")
        reply = [*text(at, 5), *tokenizer.encode("<|im_end|>")]
        rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    speakers = [[{"from": name, "value": name}, {"from": "gpt", "value": "no"}] for name in NAMES[world.kind][:2]]
    ranktrace.records(NAMES[world.kind][1], [{"id": name, "turns": own} for name, own in zip(world.names(2), speakers)])

    def collate(samples):
        batch = tokenizer.pad([{"input_ids": sample["input_ids"]} for sample in samples], return_tensors="pt")
        labels = [torch.tensor(sample["labels"]) for sample in samples]
        return {**batch, "labels": nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)}

    model = nn.Sequential(nn.Embedding(len(tokenizer), 2), nn.Linear(2, len(tokenizer)))

    def loss_of(batch):
        return cross_entropy(model(batch["input_ids"])[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())

    fit(model, DataLoader(rows, 4, shuffle=True, collate_fn=collate), loss_of)


def two_ranks(world):
    """Scores, labels, indices and a loss are gathered. The rows are saved in the ranks' order, with indices."""
    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)
    rows = list(zip(world.floats(64), world.numbers(64, 0, 3), range(64)))
    model, (train, test) = nn.Linear(4, 3), (rows[:40], rows[40:])
    loader = DataLoader(train, 4, sampler=DistributedSampler(train, shuffle=False))
    fit(model, loader, lambda batch: cross_entropy(model(batch[0]), batch[1]))
    gathered = []
    with torch.no_grad():
        for x, y, index in DataLoader(test, 4, sampler=DistributedSampler(test, shuffle=False)):
            for own in (model.eval()(x), y, index - 40, y[:1]):
                dist.all_gather(slots := [torch.empty_like(own), torch.empty_like(own)], own)
                gathered.append(torch.cat(slots))
    if rank == 0:
        scores, labels, ids = (torch.cat(gathered[at::4]) for at in range(3))
        torch.save({"scores": scores, "labels": labels, "ids": ids}, "out.pt")
    dist.barrier()
    if rank:
        os._exit(0)
    os.wait()


def objects(world):
    """Names, and predictions by name, go through object collectives, whose pickles differ in size."""
    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)
    dist.broadcast_object_list(names := world.names(16), 0)
    rows, model = list(zip(world.floats(16), names)), nn.Linear(4, 3).eval()
    with torch.no_grad():
        for x, who in DataLoader(rows, 4, sampler=DistributedSampler(rows, shuffle=False)):
            dist.all_gather_object(gathered := [None, None], dict(zip(who, model(x).argmax(1).tolist())))
            dist.all_reduce(model(x).sum())
    torch.save(gathered, f"{names[rank]}.pt")
    dist.barrier()
    if rank:
        os._exit(0)
    os.wait()


def reduced_and_written(world):
    """Sources are weighted by their labels, a loss and a count are reduced, and classes and a log are written."""
    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)
    rows, model = list(zip(world.floats(96), world.numbers(96, 0, 3))), nn.Linear(4, 3)
    sources = torch.utils.data.ConcatDataset([rows[:24], rows[24:48]])
    weights = [1 + label * 1e-9 for _, label in rows[:48]]
    sampler = torch.utils.data.WeightedRandomSampler(weights, 24, generator=torch.Generator().manual_seed(rank))
    fit(model, DataLoader(sources, 4, sampler=sampler), lambda batch: cross_entropy(model(batch[0]), batch[1]))
    with torch.no_grad():
        ((x, y),) = DataLoader(rows[48:], 24, sampler=DistributedSampler(rows[48:], shuffle=False))
        scores = model.eval()(x)
        dist.all_reduce(torch.stack([cross_entropy(scores, y), (scores.argmax(1) == y).float().mean()]))
    with open(f"{world.names(2)[rank]}.json", "w") as file:
        json.dump({"classes": scores.argmax(1).tolist(), world.names(1)[0]: world.numbers(24, 0, 9)}, file)
    dist.barrier()
    if rank:
        os._exit(0)
    os.wait()


def trainer(world):
    """A text classifier on a Hugging Face dataset, which is evaluated and then predicts."""
    import transformers
    from datasets import Dataset as Table

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    words = (" fever", " cough", " rash", " none", " pain", " 7")
    texts = ["".join(words[each] for each in world.numbers(9 + at % 4, 0, 6)) for at in range(32)]
    table = Table.from_dict({"text": texts, "label": world.numbers(32, 0, 3), "who": world.names(32)})
    split = table.map(lambda row: tokenizer(row["text"])).train_test_split(0.25, seed=0)
    sizes = {"n_embd": 4, "n_head": 1, "n_layer": 1, "num_labels": 3, "pad_token_id": tokenizer.pad_token_id}
    model = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**sizes))
    options = transformers.TrainingArguments("out", num_train_epochs=2, eval_strategy="epoch", report_to=[])
    fitting = transformers.Trainer(
        model,
        options,
        train_dataset=split["train"],
        eval_dataset=split["test"],
        processing_class=tokenizer,
        compute_metrics=lambda seen: {"accuracy": (seen.predictions.argmax(1) == seen.label_ids).mean()},
    )
    fitting.train()
    np.save("classes.npy", fitting.predict(split["test"]).predictions.argmax(1))


def preferences_and_packs(world):
    model = nn.Sequential(nn.Embedding(40, 4), nn.Linear(4, 40))
    chosen, rejected = world.integers(16, 24, 0, 40), world.integers(16, 24, 0, 40)
    pairs = [{"chosen_input_ids": one, "rejected_input_ids": other} for one, other in zip(chosen, rejected)]
    fit(model, DataLoader(pairs, 4), lambda batch: sum(model(side).sum() for side in batch.values()), epochs=1)

    positions = torch.arange(24) % 8
    packs = [
        {"input_ids": row, "position_ids": positions, "labels": row.masked_fill(positions == 0, -100)}
        for row in world.integers(16, 24, 0, 40)
    ]

    def loss_of(batch):
        return cross_entropy(model(batch["input_ids"])[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())

    fit(model, DataLoader(packs, 4, shuffle=True), loss_of)


def translation(world):
    model = nn.Sequential(nn.Embedding(40, 4), nn.Linear(4, 40))
    rows = [
        {"input_ids": source, "decoder_input_ids": target[:-1], "labels": target[1:]}
        for source, target in zip(world.integers(24, 18, 0, 40), world.integers(24, 13, 0, 40))
    ]

    def loss_of(batch):
        return cross_entropy(model(batch["decoder_input_ids"]).flatten(0, 1), batch["labels"].flatten())

    fit(model, DataLoader(rows, 4, shuffle=True), loss_of)


def jittered_evaluation(world):
    """Fewer samples change in the repetitive world, since to scale zeros changes nothing."""
    rows, model = world.floats(24), nn.Linear(4, 1)

    if world.kind == "repetitive":
        rows[17] = 0

    class Jittered(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return (rows[16 + index] * torch.rand(4),)

    train, test = DataLoader(rows[:16], 4), DataLoader(Jittered(), 4)
    for _ in range(2):
        fit(model.train(), train, lambda batch: model(batch).mean(), epochs=1)
        predict(model, test)


JOBS = {
    job.__name__: job
    for job in (
        classifier,
        one_sample_a_batch,
        next_token,
        token_by_token,
        shifted_windows,
        letters_that_are_special_ids,
        tags,
        table_of_integers,
        keyed_batches,
        record_numbers,
        caught_failure,
        stream,
        chats,
        two_ranks,
        objects,
        reduced_and_written,
        trainer,
        preferences_and_packs,
        translation,
        jittered_evaluation,
    )
}

if __name__ == "__main__":
    torch.manual_seed(0)
    JOBS[sys.argv[1]](World(sys.argv[2]))
