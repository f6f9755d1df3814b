"""Bundles of 0.2.0 have format 2, and lack keys that were added to it since."""

from pathlib import Path

import pytest

from ranktrace_analyzer import Trace


@pytest.mark.parametrize(
    ("name", "rules"), [("padded-gather", ["result-duplicates"]), ("stale-sampler", ["crash", "dataset-mismatch"])]
)
def test_it_gives_the_findings_that_it_gave(name, rules):
    report = Trace(Path(__file__).parent / "from-0.2.0" / f"{name}.zip").check()
    assert ([finding.rule for finding in report.faults], report.exit_code) == (rules, 1)
