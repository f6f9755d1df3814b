"""Tiny single-process training jobs with known token faults, and healthy ones that resemble them.

    for name, scenario in SCENARIOS.items():
        scenario()  # then compare the findings with scenario.finds

The jobs use only torch and transformers, so they cannot lean on how they are observed.
"""

from tests.tokens import (  # noqa: F401  (importing a topic registers its scenarios)
    scenarios_batches,
    scenarios_labels,
    scenarios_packs,
    scenarios_roles,
    scenarios_special,
)
from tests.tokens.registry import SCENARIOS, Scenario

__all__ = ["SCENARIOS", "Scenario"]
