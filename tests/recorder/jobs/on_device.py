"""Jobs for a GPU. Where there is none, they run on the stand-in."""

import contextlib
import itertools
import math

import fake_cuda
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parts import Numbered, process_group, say
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ranktrace
from ranktrace.tensors.snapshot import take

DEVICE = "cuda"
IS_REAL = torch.cuda.is_available()
if not IS_REAL:
    fake_cuda.install()


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")
    assert not fake_cuda.faults()


def trains_and_predicts(dtype):
    """The batches are on the device already, as they are under Accelerate's dispatch."""
    dtype = getattr(torch, dtype)
    torch.manual_seed(0)
    model = nn.Linear(64, 5000).to(DEVICE, dtype)  # wide enough to be folded
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = list(zip(torch.randn(48, 64).to(DEVICE, dtype), torch.arange(48).to(DEVICE)))
    train, test = DataLoader(samples[:24], 4), DataLoader(samples[24:], 4)
    with no_synchronising():
        for x, y in train:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            scores = torch.cat([model.eval()(x) for x, _ in test])
    ranktrace.results("scores", scores.cpu())
    say(scores=scores.float().sum().item())


def _taken(tensor):
    snapshot = take(tensor.to(DEVICE))
    torch.cuda.synchronize()
    assert snapshot.ready() and snapshot.digests().tolist() == take(tensor).digests().tolist()
    return snapshot


def digests(path):
    for tensor in torch.load(path):
        _taken(tensor)
    logits = torch.randn(2, 256, 50257).bfloat16()
    assert not (snapshot := _taken(logits)).has_array and snapshot.size == 16


def _peaks():
    """Of the device's memory since the last call, and of pinned memory."""
    if not IS_REAL:
        return fake_cuda.seen.pop("peak device bytes"), fake_cuda.seen["peak pinned bytes"]
    added = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return added, torch.cuda.host_memory_stats()["allocated_bytes.peak"]


def large_values():
    """Each is too large for the bounds if it is converted whole, or if its sums are."""
    for shape, dtype in (
        ((2, 128, 152064), torch.bfloat16),
        ((2, 128, 152064), torch.float16),
        ((1024, 32000), torch.bfloat16),
        ((4096, 4096), torch.float32),
        ((16384, 1024), torch.bfloat16),
        ((16, 1024, 1024), torch.uint8),
    ):
        tensor = torch.arange(100).to(dtype).repeat(math.prod(shape) // 100 + 1)[: math.prod(shape)].view(shape)
        there = tensor.to(DEVICE)
        for view in (lambda own: own, lambda own: own[:, 1:]):
            if IS_REAL:
                torch.cuda.reset_peak_memory_stats()
            with no_synchronising():
                snapshot = take(view(there))
            device, pinned = _peaks()
            torch.cuda.synchronize()
            assert snapshot.ready() and snapshot.digests().tolist() == take(view(tensor)).digests().tolist()
            say(device=device, pinned=pinned, sent=snapshot.size / shape[0])


def goes_round_the_ring():
    """Values of all sizes, three times as much as the ring holds, none of which is read until the end."""
    torch.manual_seed(0)
    pool, sizes = torch.randint(2**40, (2**20,)), (2 ** (19 * torch.rand(320))).long().tolist()
    there, taken = pool.to(DEVICE), []
    for start, size in enumerate(sizes):
        taken.append(take(there[start : start + size]))
        if start % 6 == 0:
            torch.cuda.synchronize()
    torch.cuda.synchronize()
    for start, (size, snapshot) in enumerate(zip(sizes, taken)):
        assert snapshot.ready() and (snapshot.array() == pool[start : start + size].numpy()).all()


def falls_behind(what):
    """The device finishes nothing until the loop is over. Its logits, or its tokens, would fill the ring twice."""
    torch.manual_seed(0)
    if what == "logits":
        model, rows = nn.Linear(4, 4000).to(DEVICE).eval(), torch.randn(4096, 4)
    else:
        model, rows = nn.Embedding(40, 1).to(DEVICE).eval(), list(torch.randint(40, (4096, 2048)).to(DEVICE))
    fake_cuda.LAG = 3600
    with torch.no_grad(), no_synchronising():
        scores = torch.cat([model(batch.to(DEVICE)) for batch in DataLoader(rows, 256)])
    fake_cuda.LAG = fake_cuda.stream.busy_until = 0
    ranktrace.results("scores", scores.cpu().flip(0))


def gathers(backend):
    with process_group(backend), torch.no_grad():
        torch.manual_seed(0)
        model, dataset, merged = nn.Linear(4, 3).to(DEVICE).eval(), Numbered(24), []
        for x, _ in DataLoader(dataset, 4, sampler=DistributedSampler(dataset, shuffle=False)):
            scores = model(x.to(DEVICE))
            slots = [torch.empty_like(scores) for _ in range(dist.get_world_size())]
            with no_synchronising() if backend == "nccl" else contextlib.nullcontext():  # gloo itself waits
                dist.all_gather(slots, scores)
                dist.all_gather(slots, scores, async_op=True).wait()
            merged.append(torch.stack(slots, 1).flatten(0, 1))
        ranktrace.results("scores", torch.cat(merged))


def counting(rows, noisy=(), masked=()):
    """Each row counts up from a token of its own."""
    torch.manual_seed(0)
    ids = (torch.randint(40, (rows, 1)) + torch.arange(24)) % 40
    for row in noisy:
        ids[row] = torch.randint(40, (24,))
    prompts = [torch.arange(24) < (24 if row in masked else 2) for row in range(rows)]
    return [{"input_ids": own, "labels": own.masked_fill(prompt, -100)} for own, prompt in zip(ids, prompts)]


def next_token_loss(model, batch, **options):
    logits = model(batch["input_ids"][:, :].contiguous())
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), **options)


def prefetched(loader):
    ahead = None
    for batch in loader:
        current, ahead = ahead, {name: value.to(DEVICE, non_blocking=True) for name, value in batch.items()}
        if current is not None:
            yield current
    yield ahead


def prefetches_and_resumes(skipped):
    """It saves after 20 batches. Sample 301 is noise."""
    rows, model = counting(400, noisy=[301]), nn.Embedding(40, 40).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.5, foreach=False)

    def train(batches):
        with no_synchronising():
            for number, batch in enumerate(batches, 1):
                (next_token_loss(model, batch) / 2).backward()
                if number % 2 == 0:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
                    optimizer.step()
                    optimizer.zero_grad()

    loader = DataLoader(rows, 4, pin_memory=IS_REAL)
    train(itertools.islice(prefetched(loader), 20))
    torch.save({"step": 10}, "last.pt")
    torch.load("last.pt")
    train(prefetched(itertools.islice(loader, skipped, None)))
    say(weights=model.weight.sum().item())


@contextlib.contextmanager
def captured(graph):
    if IS_REAL:
        with torch.cuda.graph(graph):
            yield
    else:
        graph.capture_begin()
        yield
        graph.capture_end()


def replays():
    """After the warm-up no Python runs in a step. Sample 41 has no target."""
    rows, model = counting(64, masked=[41]), nn.Embedding(40, 40).to(DEVICE)
    optimizer, graph = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.CUDAGraph()
    static = {name: torch.ones(4, 24, dtype=torch.long, device=DEVICE) for name in rows[0]}
    with torch.cuda.stream(torch.cuda.Stream()) if IS_REAL else contextlib.nullcontext():
        next_token_loss(model, static).backward()
        optimizer.step()
    torch.cuda.synchronize()
    optimizer.zero_grad()
    with captured(graph):
        loss = next_token_loss(model, static)
        loss.backward()
        optimizer.step()
    for batch in DataLoader(rows, 4):
        for name, buffer in static.items():
            buffer.copy_(batch[name])
        graph.replay()
        say(loss=loss.item())
    assert not fake_cuda.faults()


def mixed_precision(how):
    """A transformers model on packs, with float16 under a `GradScaler` or with bfloat16."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, use_cache=False, **sizes)).to(DEVICE)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(enabled="scaler" in how)
    if "checkpointed" in how:
        model.gradient_checkpointing_enable()
    forward = torch.compile(model, mode="reduce-overhead") if "compiled" in how else model
    positions = torch.cat([torch.arange(10), torch.arange(14)])
    extra = {"position_ids": positions} | ({"attention_mask": torch.ones(24).long()} if "ones" in how else {})
    for number, batch in enumerate(prefetched(DataLoader([row | extra for row in counting(96)], 4)), 1):
        with torch.autocast(DEVICE, torch.float16 if "scaler" in how else torch.bfloat16):
            loss = forward(**batch).loss
        scaler.scale(loss if "compiled" in how else loss / 2).backward()
        say(loss=round(loss.item(), 2))
        if number % 2 == 0 or "compiled" in how:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def bad_token():
    """Under NCCL, the lookup does not raise, and the process may be aborted. Sample 881 holds an id too large."""
    rows = counting(960)
    rows[881]["input_ids"][5] = 40
    with process_group("nccl"):
        model = nn.parallel.DistributedDataParallel(nn.Embedding(40, 40).to(DEVICE))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in prefetched(DataLoader(rows, 4)):
            (loss := next_token_loss(model, batch)).backward()
            optimizer.step()
            loss.item()
