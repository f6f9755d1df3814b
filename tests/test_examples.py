"""The bundles in traces/ give their known verdicts, word for word. These tests need no torch."""

import subprocess
import sys

import pytest

from ranktrace_analyzer import Trace
from tests.support.truth import assert_truth
from traces.cases import FOLDER, examples
from traces.record import record


@pytest.mark.parametrize("example", examples(), ids=str)
def test_bundle_gives_its_expected_output(example):
    report = Trace(example.bundle).check()
    assert_truth(report, example.finds, example.allows, example.samples)
    assert f"{report}\n" == example.expected.read_text(encoding="utf-8"), "to accept: make expected"


@pytest.mark.parametrize(
    "name", ["role-repeat/broken", "zero-batches/broken", "wrong-batch/broken", "sharegpt-roles/broken"]
)
def test_job_still_has_its_fault_when_recorded_again(name, tmp_path):
    example = next(example for example in examples() if str(example) == name)
    record(example, tmp_path)
    assert_truth(Trace(tmp_path).check(), example.finds, example.allows, example.samples)


def test_checking_imports_no_training_library():
    script = (
        "import sys; from ranktrace_analyzer import Trace; Trace(sys.argv[1]).check();"
        "print(sorted({'torch', 'transformers', 'pandas', 'deepdiff', 'jinja2', 'rich'} & sys.modules.keys()))"
    )
    bundle = FOLDER / "masked-packs" / "broken.zip"
    assert subprocess.check_output([sys.executable, "-c", script, bundle], text=True) == "[]\n"
