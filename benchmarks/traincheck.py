"""ranktrace beside TrainCheck, on one job with two ranks."""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.recorder import FIXED_ALLOCATOR, loop_cost, slowdown
from benchmarks.timing import RANKTRACE, interleave, run

ROUNDS = 3
PATIENCE_SECONDS, TIMED_OUT = 300, 124
ROOT = Path(__file__).resolve().parents[1]
# One step in ten is the cheaper of its two modes. ranktrace records every step.
COLLECT = (
    "traincheck-collect -p job.py -s launch.sh --models-to-track model --model-tracker-style subclass "
    "--sampling-interval 10 --warm-up-steps 10"
)
ANALYSES = (
    # Inference with this relation does not finish in minutes.
    "traincheck-infer -f traincheck -o invariants.json --disable-relation ConsistencyRelation",
    "traincheck-check -f traincheck -i invariants.json -o checked",
)


def _loop_into(folder, *command):
    shutil.rmtree(folder, ignore_errors=True)
    return loop_cost(*command)


def _compare_recording(arguments):
    job = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "job.py", *arguments]
    # TrainCheck replaces PYTHONPATH, so its script has to add to it.
    Path("launch.sh").write_text(f'export PYTHONPATH="$PYTHONPATH:{ROOT}"\ntorchrun {shlex.join(job)}\n')
    bare = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "torch.distributed.run", *job]
    loops = interleave(
        ROUNDS,
        bare=lambda: loop_cost(*bare),
        ranktrace=lambda: _loop_into("ranktrace", *RANKTRACE, "record", "-o", "ranktrace", *bare),
        traincheck=lambda: _loop_into("traincheck", *COLLECT.split(), "--output-dir", "traincheck"),
    )
    for tool in ("ranktrace", "traincheck"):
        size = sum(path.stat().st_size for path in Path(tool).rglob("*") if path.is_file())
        yield f"{tool}: {slowdown(loops[tool], loops['bare'])}, trace {size / 1e6:.2f} MB"


def _compare_analysis():
    cost = run(*RANKTRACE, "check", "ranktrace")
    yield f"ranktrace check: {cost.seconds:.1f} s, {cost.megabytes:,.0f} MB"
    for command in map(str.split, ANALYSES):
        cost = run("timeout", PATIENCE_SECONDS, *command, statuses=(0, TIMED_OUT))
        if cost.seconds >= PATIENCE_SECONDS:
            yield f"{command[0]}: unfinished after {PATIENCE_SECONDS} s"
            return
        yield f"{command[0]}: {cost.seconds:.1f} s, {cost.megabytes:,.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a virtual environment with torch and traincheck")
    parser.add_argument("job", nargs=argparse.REMAINDER, help="a script that prints LOOP lines, and its arguments")
    options = parser.parse_args()
    script, *arguments = options.job or [ROOT / "benchmarks" / "jobs.py", "short_steps", "200"]
    path = f"{options.environment.resolve() / 'bin'}{os.pathsep}{os.environ['PATH']}"
    os.environ |= FIXED_ALLOCATOR | {"OMP_NUM_THREADS": "1", "PATH": path}
    with tempfile.TemporaryDirectory() as work:
        shutil.copy(script, Path(work, "job.py"))
        os.chdir(work)
        for lines in (_compare_recording(arguments), _compare_analysis()):
            for line in lines:
                print(line, flush=True)


main()
