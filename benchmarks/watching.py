"""What `watch` and `check --steps` cost on a short run and on a long one, which should be the same."""

import functools
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.timing import RANKTRACE, interleave, run

LENGTHS = {"short": 2_000, "long": 125_000}  # steps of 8 samples, with each sample's loss
EPOCH_STEPS, WINDOW_STEPS = 12_500, 100
PACE_SECONDS = 0.1  # of a step, once the run has its length
QUIET_SECONDS = 30  # for which a healthy job is watched
PATIENCE_SECONDS = 60
PLANTED = ("batch-schema", "non-finite")
THIS_MODULE = (sys.executable, "-m", "benchmarks.watching")


def job(folder, steps):
    """It reaches its length at full speed. Then it slows down, and a file with a rule's name plants that fault."""
    import torch

    import ranktrace

    class Points(torch.utils.data.Dataset):
        rows = torch.randn(8 * EPOCH_STEPS, 16, generator=torch.Generator().manual_seed(0))

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index], index % 10

    def is_asked(name):
        return step >= steps and (folder / name).exists()

    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x.double() if is_asked("batch-schema") else x, y

    with ranktrace.start(folder / "trace"):
        model, step = torch.nn.Linear(16, 10), 0
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        loader = torch.utils.data.DataLoader(Points(), 8, shuffle=True, collate_fn=collate)
        while True:
            for x, y in loader:
                loss = torch.nn.functional.cross_entropy(model(x.float()), y)
                (loss * torch.nan if is_asked("non-finite") else loss).backward()
                optimizer.step()
                optimizer.zero_grad()
                if (step := step + 1) >= steps:
                    (folder / "long-enough").touch()
                    time.sleep(PACE_SECONDS)
                if is_asked("stop"):
                    return


def _watch(folder):
    """The CPU seconds of each look at the healthy job, and the seconds from each fault to its finding."""
    from ranktrace_analyzer import Finding
    from ranktrace_analyzer.watching.follow import Watcher

    looks, delays = [], {}

    class Timed(Watcher):
        def look(self):
            began = time.process_time()
            yield from super().look()
            looks.append(time.process_time() - began)
            yield "looked"

    news = Timed(folder / "trace", False, [], {}).follow()

    def faults_within(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if isinstance(each := next(news), Finding) and each.severity != "note":
                yield each.rule

    while not looks:
        next(news)
    if found := list(faults_within(QUIET_SECONDS)):
        raise SystemExit(f"the healthy job has findings: {found}")
    healthy = list(looks)
    for rule in PLANTED:
        (folder / rule).touch()
        began = time.monotonic()
        if rule not in faults_within(PATIENCE_SECONDS):
            raise SystemExit(f"{rule} was not found")
        delays[rule] = time.monotonic() - began
    return healthy, delays


def watching(length, work, pairs):
    folder, steps = work / f"watched-{length}", LENGTHS[length]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with subprocess.Popen([*THIS_MODULE, folder, str(steps)]) as process:
        try:
            while not (folder / "long-enough").exists():
                if process.poll() is not None:
                    raise SystemExit("the job failed")
                time.sleep(0.2)
            # In a process of its own, or the commands below would inherit its peak memory.
            (first, *later), delays = json.loads(run(*THIS_MODULE, folder).output)
        finally:
            (folder / "stop").touch()
    checking = [each for each in later if each > 0.01]  # the others saw that nothing was written
    yield f"{steps:,} steps; the first look takes {first:.2f} s of CPU"
    yield (
        f"a later look: {statistics.median(checking):.2f} s of CPU, at most {max(checking):.2f} s; "
        f"{sum(later) / QUIET_SECONDS:.0%} of a core"
    )
    yield "from the fault to its finding: " + ", ".join(f"{rule} {delay:.1f} s" for rule, delay in delays.items())
    check = functools.partial(run, *RANKTRACE, "check", folder / "trace", statuses=(0, 1))
    window = f"{steps // 2}:{steps // 2 + WINDOW_STEPS - 1}"
    for name, costs in interleave(pairs or 5, whole=check, window=lambda: check("--steps", window)).items():
        seconds, memory = statistics.median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs)
        yield f"check{f' --steps {window}' if name == 'window' else ''}: {seconds:.2f} s, {memory:,.0f} MB"


SUITES = {f"watch/{length}": functools.partial(watching, length) for length in LENGTHS}

if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, steps]:
            job(Path(folder), int(steps))
        case [folder]:
            print(json.dumps(_watch(Path(folder))))
