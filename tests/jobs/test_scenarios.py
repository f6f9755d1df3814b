"""Every scenario gets its known verdict, from its trace and from a default bundle."""

import pytest

from tests.jobs.tokens.scenarios import SCENARIOS
from tests.support.recorded import record
from tests.support.truth import assert_bundle_agrees


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, tmp_path):
    scenario = SCENARIOS[name]
    trace = record(tmp_path, scenario, scenario.raises)
    report = trace.check()

    assert not [result.reason for result in report.rules if result.broke]
    assert scenario.finds <= {finding.rule for finding in report.faults} <= scenario.finds | scenario.allows, report
    assert scenario.passes <= {result.rule for result in report.rules if result.status == "passed"}, report
    if scenario.samples is not None:
        named = {sample for finding in report.faults if finding.rule == scenario.rule for sample in finding.samples}
        assert sorted(named) == scenario.samples
    assert_bundle_agrees(trace, report, tmp_path / "bundle.zip")
