"""Records the example cases again, and rewrites their bundles and expected output: `python -m traces.record`."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from traces.cases import Example, examples

RANKTRACE = [sys.executable, "-m", "ranktrace_analyzer"]
QUIET = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def record(example: Example, trace: Path) -> None:
    command = [*RANKTRACE, "record", "-o", str(trace), *example.record, "--", *example.command]
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(example.starts):
            done = subprocess.run(command, cwd=scratch, env=os.environ | QUIET, capture_output=True, text=True)
            if (done.returncode != 0) != example.crashes:
                raise SystemExit(f"{done.stdout}{done.stderr}\n{example} exited with {done.returncode}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the runs that match, as in padded-gather/broken")
    parser.add_argument("--text-only", action="store_true", help="keep the bundles, and rewrite the expected output")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the traces")
    options = parser.parse_args()
    for example in examples():
        if not re.search(options.pattern, str(example)):
            continue
        if not options.text_only:
            with tempfile.TemporaryDirectory() as scratch:
                trace = (options.keep or Path(scratch)).resolve() / str(example)
                record(example, trace)
                bundle = [*RANKTRACE, "bundle", str(trace), "-o", str(example.bundle), "--force", *example.shares]
                subprocess.run(bundle, check=True, stdout=subprocess.DEVNULL)
        output = subprocess.run([*RANKTRACE, "check", str(example.bundle)], stdout=subprocess.PIPE).stdout
        example.expected.write_bytes(output)
        print(f"{example}: {output.decode().splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    main()
