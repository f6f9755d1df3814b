"""Every scenario gets its known verdict, from its trace and from a default bundle."""

import pytest

from tests.jobs.tokens.scenarios import SCENARIOS
from tests.support.recorded import record
from tests.support.truth import assert_bundle_agrees, assert_truth


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, tmp_path):
    scenario = SCENARIOS[name]
    trace = record(tmp_path, scenario, scenario.raises)
    report = trace.check()
    assert_truth(report, scenario.finds, scenario.allows, scenario.samples, scenario.passes, scenario.skips)
    assert_bundle_agrees(trace, report, tmp_path / "bundle.zip")
