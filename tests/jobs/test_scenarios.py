"""Every scenario gets its known verdict, from its trace and from a default bundle."""

import pytest

from tests.jobs.tokens.scenarios import SCENARIOS
from tests.support.disguises import DISGUISES
from tests.support.recorded import record
from tests.support.truth import assert_bundle_agrees, assert_not_deceived, assert_truth


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, tmp_path):
    scenario = SCENARIOS[name]
    trace = record(tmp_path, scenario, scenario.raises)
    report = trace.check()
    assert_truth(report, scenario.finds, scenario.allows, scenario.samples, scenario.passes, scenario.skips)
    assert_bundle_agrees(trace, report, tmp_path / "bundle.zip")


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_disguise_makes_no_pass_and_no_finding(name, disguise, tmp_path):
    scenario = SCENARIOS[name]

    def disguised():
        with DISGUISES[disguise]():
            scenario()

    assert_not_deceived(record(tmp_path, disguised, scenario.raises).check(), scenario.finds, scenario.allows)


def test_every_healthy_scenario_pins_a_rule():
    assert not [name for name, each in SCENARIOS.items() if not (each.finds or each.passes or each.skips)]
