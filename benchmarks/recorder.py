"""What recording costs a job: time, memory and disk."""

import functools
import json
import os
import re
import shutil
import statistics
import sys

from benchmarks.timing import RANKTRACE, interleave, ratio, run

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
RANKS = {"short_steps": 2, "trainer": 2, "trl": 2, "distilgpt2": 1, "resnet18": 1}
# glibc tunes these to what a process has freed, which by luck can make the recorded job a tenth faster.
FIXED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def loop_cost(*command, statuses=(0,)):
    done = run(*command, statuses=statuses)
    lines = [json.loads(found) for found in re.findall(r"LOOP (\{.*\})", done.output + done.errors)]
    return {key: statistics.mean(line[key] for line in lines) for key in lines[0]}


def slowdown(loops, bare):
    wall, cpu = (ratio([loop[key] for loop in loops], [loop[key] for loop in bare]) for key in ("wall", "cpu"))
    return f"wall {wall}, CPU {cpu}"


def overhead(command, work, pairs):
    """`command` prints a line `LOOP {"wall": ..., "cpu": ...}` on each rank."""
    trace = work / "overhead"
    os.environ |= FIXED_ALLOCATOR
    loops = interleave(
        pairs or 9,
        bare=lambda: loop_cost(*command),
        recorded=lambda: loop_cost(*RANKTRACE, "record", "-o", trace, *command),
    )
    run(*RANKTRACE, "check", trace, statuses=(0, 1))  # a trace with gaps would make the ratios meaningless
    shutil.rmtree(trace)
    for name in FIXED_ALLOCATOR:
        del os.environ[name]
    seconds = statistics.median(loop["wall"] for loop in loops["bare"])
    steps = loops["bare"][0].get("steps")
    step = f"; {1000 * seconds / steps:,.1f} ms a step" if steps else ""
    if "thread" in loops["bare"][0]:
        added = statistics.median(own["thread"] - bare["thread"] for own, bare in zip(loops["recorded"], loops["bare"]))
        step += f", and {1000 * added / steps:+,.1f} ms on its thread"
    yield slowdown(loops["recorded"], loops["bare"]) + step
    for memory in {"device", "pinned"} & loops["bare"][0].keys():
        bare, recorded = (max(loop[memory] for loop in loops[side]) / 1e6 for side in ("bare", "recorded"))
        yield f"peak {memory} memory {bare:,.0f} MB, and {recorded - bare:+,.0f} MB when recorded"


def _job(name):
    launcher = [*TORCHRUN, "--nproc-per-node", RANKS[name]] if RANKS[name] > 1 else [sys.executable]
    return [*launcher, "-m", "benchmarks.jobs", name]


def _waiting(kind, workers, work, pairs):
    yield from overhead([sys.executable, "-m", "benchmarks.waits", kind, workers], work, pairs or 3)


def _on_gpu(name, work, pairs):
    if shutil.which("nvidia-smi"):
        yield from overhead([sys.executable, "-m", "benchmarks.gpu_jobs", name], work, pairs or 3)
    else:
        yield "needs a GPU"


def _preflight(kind, work, pairs):
    job, trace = [sys.executable, "-m", "benchmarks.reading", kind], work / "preflight"
    loops = interleave(
        pairs or 5,
        bare=lambda: loop_cost(*job, "bare"),
        read=lambda: loop_cost(*RANKTRACE, "preflight", "-o", trace, *job, "trained", statuses=(0, 1)),
    )
    shutil.rmtree(trace)
    seconds = statistics.median(loop["wall"] / loop["steps"] for loop in loops["bare"])
    yield f"{slowdown(loops['read'], loops['bare'])}; {1000 * seconds:,.2f} ms a batch"


def _probe(name, work, pairs):
    yield from run(sys.executable, "-m", "benchmarks.probes", name, work).output.splitlines()


SUITES = {f"record/{name}": functools.partial(overhead, _job(name)) for name in RANKS}
SUITES |= {
    f"wait/{kind}{'+workers' * bool(workers)}": functools.partial(_waiting, kind, workers)
    for kind in ("tokens", "float32", "channels-last", "uint8")
    for workers in (0, 2)
}
SUITES |= {f"record/{name}": functools.partial(_probe, name) for name in ("snapshot", "memory", "stalled", "size")}
SUITES |= {f"preflight/{kind}": functools.partial(_preflight, kind) for kind in ("table", "tensors")}
SUITES |= {f"gpu/{name}": functools.partial(_on_gpu, name) for name in ("resnet50", "llama", "llama_evaluation")}
