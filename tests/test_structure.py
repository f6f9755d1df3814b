"""What docs/extending.md promises. Each addition is tried on a copy of the packages."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ranktrace_analyzer import Trace
from ranktrace_analyzer.rules import built_in_rules
from traces.cases import FOLDER

ROOT = Path(__file__).parent.parent
PACKAGES = [ROOT / "recorder/ranktrace", ROOT / "analyzer/ranktrace_analyzer"]

TOKEN_RULE = '''
import numpy as np

from ranktrace_analyzer.derived.tokens.signs import Sign, at_rows, detector
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows
from ranktrace_analyzer.rules.tokens.judging import judge_scans

SHORT = Sign()


@detector
def _short(block):
    yield at_rows(SHORT, block.rows, np.diff(block.rows.offsets) < 10**6)


def _judge(run, scan):
    faulty = FaultyRows(run, scan, scan.showing(SHORT))
    yield faulty.finding("these are short", faulty.excerpt("it ends here", SHORT))


@rule
def short_rows(run):
    """A row is short."""
    return judge_scans(run, _judge)
'''

ADAPTER = """
from ranktrace.runtime.patching import watch
from ranktrace.runtime.stacks import Stack

HOOKS = {"tiny_library": "install"}
STACK = Stack(packages=("tiny_library",))


def install(module):
    watch(module, "fit", _fitting)


def _fitting(recording, loader):
    recording.library_step = lambda: 41
"""


@pytest.fixture
def copy(tmp_path):
    for name in ("recorder", "analyzer"):
        shutil.copytree(ROOT / name, tmp_path / "copy", dirs_exist_ok=True)
    return tmp_path / "copy"


def run_copy(copy, *arguments):
    command = [sys.executable, "-m", "ranktrace_analyzer", *map(str, arguments)]
    return subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, capture_output=True, text=True)


def test_a_token_rule_is_one_file(copy):
    (copy / "ranktrace_analyzer/rules/tokens/short_rows.py").write_text(TOKEN_RULE)
    done = run_copy(copy, "check", FOLDER / "masked-packs/fixed.zip")
    assert "error[short-rows]: these are short" in done.stdout, done.stderr


def test_a_stack_is_one_file(copy):
    (copy / "ranktrace/adapters/tiny.py").write_text(ADAPTER)
    (copy / "tiny_library.py").write_text("__version__ = '7'\ndef fit(loader):\n    list(loader)\n")
    job = "import torch, tiny_library; tiny_library.fit(torch.utils.data.DataLoader(range(4), 2))"
    assert run_copy(copy, "record", "-o", "trace", "--", sys.executable, "-c", job).returncode == 0
    run = Trace(copy / "trace").run
    assert (run.table("batches", "step")["step"].to_list(), run.info.versions["tiny_library"]) == ([41, 41], "7")


def test_only_its_adapter_names_accelerate_in_the_recorder():
    naming = [path.name for path in PACKAGES[0].rglob("*.py") if re.search("[Aa]ccelerate", path.read_text("utf-8"))]
    assert naming == ["accelerate.py"]


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_few_files_lie_loose(package):
    assert len(list(package.glob("*.py"))) <= 6


def test_every_rule_that_a_finding_may_follow_exists():
    text = "".join(path.read_text("utf-8") for path in (PACKAGES[1] / "rules").rglob("*.py"))
    named = {name for own in re.findall(r"follows ?= ?\((.*?)\)", text) for name in re.findall(r'"([a-z-]+)"', own)}
    assert named and named <= built_in_rules().keys()
