"""Reads ranktrace traces and bundles, and checks them. It never imports torch. See docs/python-api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from ranktrace_analyzer.errors import RanktraceError

if TYPE_CHECKING:
    from ranktrace_analyzer.checking.checker import Report
    from ranktrace_analyzer.comparing.compare import Comparison, diff
    from ranktrace_analyzer.findings.differences import Difference
    from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Skipped, Verified
    from ranktrace_analyzer.reading.run import Run
    from ranktrace_analyzer.rules.rule import Rule, rule
    from ranktrace_analyzer.trace import Trace

__all__ = [
    "Comparison",
    "Difference",
    "Finding",
    "Inapplicable",
    "RanktraceError",
    "Report",
    "Rule",
    "Run",
    "Skipped",
    "Trace",
    "Verified",
    "diff",
    "rule",
]

# Imported on first use, so that `ranktrace record` does not wait for polars.
_HOMES = {
    "Comparison": "comparing.compare",
    "Difference": "findings.differences",
    "Finding": "findings.outcomes",
    "Inapplicable": "findings.outcomes",
    "Report": "checking.checker",
    "Rule": "rules.rule",
    "Run": "reading.run",
    "Skipped": "findings.outcomes",
    "Trace": "trace",
    "Verified": "findings.outcomes",
    "diff": "comparing.compare",
    "rule": "rules.rule",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
