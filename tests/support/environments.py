"""Environments of their own for other people's libraries, outside CI."""

import os
import subprocess
import sys

RANKTRACE = [sys.executable, "-m", "ranktrace_analyzer"]
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "USE_HF": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def install(environment, python, requirements, emptied=()):
    """Each list is complete, because the libraries' own requirements would bring GPU kernels and another torch."""
    if not (environment / "installed").exists():
        subprocess.run([python, "-m", "venv", environment], check=True)
        pip = [environment / "bin/pip", "install", "--quiet"]
        subprocess.run([*pip, "torch==2.13.0"], check=True)
        subprocess.run([*pip, "--no-deps", "-r", requirements], env=os.environ | {"DS_BUILD_OPS": "0"}, check=True)
        for path in emptied:
            (next(environment.glob("lib/*/site-packages")) / path).write_text("")
        (environment / "installed").touch()
    return environment / "bin"
