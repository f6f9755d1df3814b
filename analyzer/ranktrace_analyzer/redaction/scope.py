"""What must stay consistent over all that is shared together: its clock, its numbers, and whose text it keeps."""

from dataclasses import dataclass

from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.redaction.names import Numbering
from ranktrace_analyzer.redaction.selection import Selection


@dataclass(frozen=True)
class Scope:
    run: Run  # as it was recorded
    run_id: str
    start: float
    key: int  # random, so that no two bundles agree on a number that stands for a digest
    number: Numbering
    text: Selection

    def launch(self, name: str) -> str:
        return str(self.number("launch", name))

    def renamed(self, kind: str, value: int | None) -> int | None:
        """For digests of something other than data. None and 0 mean that there is none."""
        if not value:
            return value
        return self.number(kind, value) if kind == "view" else self.key - self.number("digest", value)
