import argparse
import os
import re
from pathlib import Path

from benchmarks import analysis, disk, recorder, watching

SUITES = recorder.SUITES | disk.SUITES | analysis.SUITES | watching.SUITES


def main():
    parser = argparse.ArgumentParser(description="Run with nothing else on the machine.")
    parser.add_argument("pattern", nargs="?", default="", help=f"only those that match, of: {', '.join(SUITES)}")
    parser.add_argument("--pairs", type=int, help="how many interleaved pairs to time")
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="where the large traces are kept")
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    options.work.mkdir(parents=True, exist_ok=True)
    for name, suite in SUITES.items():
        if re.search(options.pattern, name):
            for line in suite(options.work.resolve(), options.pairs):
                print(f"{name:<28}{line}", flush=True)


main()
