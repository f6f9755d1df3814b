"""Tiny single-process training jobs with known token faults, and healthy ones that resemble them.

    for name, scenario in SCENARIOS.items():
        scenario()  # then compare the findings with scenario.finds

The jobs use only torch and transformers, so they cannot lean on how they are observed.
"""

from tests.jobs.tokens import (
    scenarios_batches,  # noqa: F401
    scenarios_formats,  # noqa: F401
    scenarios_labels,  # noqa: F401
    scenarios_media,  # noqa: F401
    scenarios_packs,  # noqa: F401
    scenarios_roles,  # noqa: F401
    scenarios_special,  # noqa: F401
)
from tests.jobs.tokens.registry import SCENARIOS, Scenario

__all__ = ["SCENARIOS", "Scenario"]
