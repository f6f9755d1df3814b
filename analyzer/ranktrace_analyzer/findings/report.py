"""What checking a trace says."""

from dataclasses import dataclass, field
from typing import Literal

from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Skipped, Verified

Verdict = Literal["clean", "faults", "inconclusive"]


@dataclass
class RuleResult:
    rule: str
    status: Literal["passed", "failed", "skipped"] = "skipped"
    coverage: list[Verified] = field(default_factory=list)
    skips: list[Skipped] = field(default_factory=list)
    broke: bool = False  # the rule itself raised

    @property
    def verified(self) -> list[str]:
        return [each.statement for each in self.coverage]

    @property
    def blind_spots(self) -> list[Skipped]:
        return [each for each in self.skips if not isinstance(each, Inapplicable)]

    @property
    def applies(self) -> bool:
        return self.status != "skipped" or bool(self.coverage or self.blind_spots)

    @property
    def unchecked(self) -> list[str]:
        """For a rule that was skipped, also what it does not apply to."""
        return list(dict.fromkeys(map(str, self.skips if self.status == "skipped" else self.blind_spots)))

    @property
    def reason(self) -> str:
        lead = "" if self.status == "skipped" and not self.coverage else "not checked: "
        return "; ".join([*self.verified, *(lead + why for why in self.unchecked)])


@dataclass(repr=False)
class Checked:
    findings: list[Finding]
    rules: list[RuleResult]
    doubts: list[str]  # why it cannot be called clean
    remarks: list[str] = field(default_factory=list)
    attempts: int = 1
    seen: list[str] = field(default_factory=list)  # the run, and then its first loaders
    steps: str = ""  # the window that was read, as "steps 100-200"; empty for the whole run

    @property
    def faults(self) -> list[Finding]:
        """The errors and warnings."""
        return [finding for finding in self.findings if finding.severity != "note"]

    @property
    def verdict(self) -> Verdict:
        if self.faults:
            return "faults"
        return "inconclusive" if self.doubts else "clean"

    @property
    def exit_code(self) -> int:
        if any(result.broke for result in self.rules):
            return 2
        return {"clean": 0, "faults": 1, "inconclusive": 3}[self.verdict]
