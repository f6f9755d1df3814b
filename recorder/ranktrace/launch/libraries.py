"""Makes sure that the job's Python can load what the recorder needs, before hours of a run are spent without it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from ranktrace.launch import LaunchError
from ranktrace.settings import NEEDED_LIBRARIES

_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?", re.IGNORECASE)
_PATIENCE_SECONDS = 60
# pyarrow 26 and later refuse to load beside numpy 1, and do not tell pip so.
_BESIDE_NUMPY_1 = {"pyarrow": "pyarrow<26"}

# Prints the libraries that do not load. Another Python matters only if it could train, and could run the recorder.
_PROBE = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import importlib.util, json
problems = {}
if sys.argv[1] == sys.prefix + sys.version or sys.version_info >= (3, 10) and importlib.util.find_spec("torch"):
    for name in sys.argv[2:]:
        try:
            __import__(name)
        except Exception as error:
            problems[name] = str(error).strip().partition("\\n")[0]
print(json.dumps([problems, getattr(sys.modules.get("numpy"), "__version__", "")]))
"""


def _python_of(program: str) -> str:
    """The Python that a program is, or that its first line names; or else ours."""
    path = shutil.which(program) or ""
    if _PYTHON.fullmatch(os.path.basename(path)):
        return path
    try:
        with open(path, "rb") as script:
            line = os.fsdecode(script.readline(4096))
    except OSError:
        return sys.executable
    words = line[2:].split() if line.startswith("#!") else []
    named = next((word for word in words if _PYTHON.fullmatch(os.path.basename(word))), "")
    return shutil.which(named) or sys.executable


def require_libraries(command: Sequence[str]) -> None:
    python = _python_of(command[0])
    probe = [python, "-c", _PROBE, sys.prefix + sys.version, *NEEDED_LIBRARIES]
    try:
        done = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS)
        problems, numpy_version = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, IndexError, ValueError):
        return  # nothing is known against it, and a rank that cannot record says so itself
    if problems:
        name, why = next(iter(problems.items()))
        pins = _BESIDE_NUMPY_1 if numpy_version.startswith("1.") else {}
        mend = shlex.join([python, "-m", "pip", "install", "--upgrade", *(pins.get(each, each) for each in problems)])
        raise LaunchError(
            f"recording needs {name}, which does not load ({why}). The job was not started. To mend it, run: {mend}"
        )
