"""Makes a bundle: whole if it fits, and otherwise with the full run's findings and the batches around them."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from ranktrace.format.events import EVENTS, StateLoaded, StateSaved
from ranktrace.format.tables import FORMAT_VERSION
from ranktrace_analyzer.bundling.archive import Cut, TooLargeError, add_manifest, write_runs
from ranktrace_analyzer.bundling.carrying import outcomes_to_carry
from ranktrace_analyzer.checking.checker import Report, check_runs
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.outcomes import MOST_SAMPLES
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.redaction.selection import Selection, samples_in_findings
from ranktrace_analyzer.redaction.views import Redaction
from ranktrace_analyzer.rendering.as_json import report_as_json
from ranktrace_analyzer.rules import built_in_rules
from ranktrace_analyzer.trace import Trace

DEFAULT_LIMIT = 25_000_000  # what GitHub takes as an attachment
_FEWEST_BYTES_A_SAMPLE = 4
_FREQUENT_EVENTS = {"loss", "scoring", "gradients", "attention", "contrast", "random", "result", "metric"}

Text = Literal["none", "findings", "all"]


@dataclass
class Bundle:
    size: int
    text: Text
    text_samples: int  # how many samples' text it holds, under `findings`
    has_losses: bool
    left_out: str | None  # set if it was cut to size


def _runs_to_keep(trace: Trace) -> list[Run]:
    """A run that loaded a checkpoint is judged against the one that saved it, so that one comes too."""
    first = trace.attempts[0]
    saving = [run for run in first.earlier if run.all(StateSaved)] if first.all(StateLoaded) else []
    return [*saving[-1:], *trace.attempts]


def _ends(steps: range) -> dict[str, int]:
    return {"start": steps.start, "stop": steps.stop}


def _cuts(judged: list[Run], written: list[Run], report: Report) -> Iterator[tuple[Cut, int]]:
    """Ever smaller selections, each with how many samples of a finding it keeps."""
    twins = dict(zip(judged, written))
    for most, kinds in ((50, set(EVENTS)), (3, set(EVENTS) - _FREQUENT_EVENTS)):
        places = samples_in_findings(judged, report.findings, most, 2).places
        yield Cut(Selection(places={(twins[run], rank): own for (run, rank), own in places.items()}), kinds), most
    yield Cut(Selection(), {"process", "end"}), 0


class _Writing:
    def __init__(
        self, trace: Trace, text: Text, losses: bool, limit: int | None, on_step: Callable[[str], None]
    ) -> None:
        self._trace, self._text, self._limit, self._on_step = trace, text, limit, on_step
        self._kept_text = Selection(everything=text == "all")
        if text == "findings":
            findings = trace.check(on_rule=on_step).findings
            self._kept_text = samples_in_findings(trace.attempts, findings, MOST_SAMPLES, None)
        self._redaction = Redaction(_runs_to_keep(trace), self._kept_text if self._kept_text.has_any else None, losses)
        self._has_losses = losses and (trace.losses_were_chosen or any(run.has_losses for run in trace.attempts))
        self._manifest: dict[str, Any] = {"format": FORMAT_VERSION, "text": text, "losses": self._has_losses}
        if trace.steps is not None:
            windows = {run.info.run: _ends(run.window) for run in self._redaction.bundled if run.window is not None}
            self._manifest |= {"steps": _ends(trace.steps), "windows": windows}

    def write(self, file: IO[bytes]) -> Bundle:
        batches = [run.table("batches", "samples")["samples"] for run in self._trace.attempts]
        samples = int(sum(each.cast(int).sum() for each in batches))
        if self._limit is None or samples * _FEWEST_BYTES_A_SAMPLE <= self._limit:
            with contextlib.suppress(TooLargeError):
                return self._whole(file)
        if self._trace.carried is not None:
            raise RanktraceError(
                f"{self._trace.path} was already cut to size; make a smaller bundle from the trace itself"
            )
        whole = f"{count_of(sum(map(len, batches)), 'batch')} and {count_of(samples, 'delivery', 'deliveries')}"
        return self._cut(file, whole)

    def _finish(self, file: IO[bytes], extra: dict[str, Any]) -> Bundle:
        add_manifest(file, self._manifest | extra, self._limit)
        left_out = extra["cut"]["left_out"] if "cut" in extra else None
        return Bundle(file.tell(), self._text, self._kept_text.samples, self._has_losses, left_out)

    def _whole(self, file: IO[bytes]) -> Bundle:
        write_runs(file, self._redaction.bundled, self._limit, None, self._on_step)
        if (cut := self._trace.shareable_cut()) is not None:
            return self._finish(file, {"cut": cut})
        file.flush()
        carried = outcomes_to_carry(Path(file.name), self._redaction.unquoted, self._kept_text.has_any, self._on_step)
        return self._finish(file, {"carried": carried})

    def _cut(self, file: IO[bytes], whole: str) -> Bundle:
        # Checked as redacted, so that the findings quote nothing that the bundle may not hold.
        last = slice(-len(self._trace.attempts), None)
        judged, written = self._redaction.with_text[last], self._redaction.bundled
        report = check_runs(judged, list(built_in_rules().values()), on_rule=self._on_step)
        cuts = list(_cuts(judged, written[last], report))
        for run in judged:
            run.forget()
        whose = "run's" if self._trace.steps is None else "window's"
        for cut, most in cuts:
            kept = f"only the batches that hold the first {most} samples of each finding"
            left_out = f"of the {whose} {whole}, it keeps {kept if cut.batches.has_any else 'none'}"
            with contextlib.suppress(TooLargeError):
                write_runs(file, written, self._limit, cut, self._on_step)
                return self._finish(file, {"cut": {"left_out": left_out, "report": report_as_json(report)}})
        raise RanktraceError(f"even the findings alone take more than {self._limit:,} bytes; raise --max-size")


def write_bundle(
    trace: Trace,
    path: Path,
    text: Text = "none",
    limit: int | None = DEFAULT_LIMIT,
    on_step: Callable[[str], None] = lambda step: None,
    losses: bool = False,
) -> Bundle:
    """The file appears whole or not at all."""
    if trace.carried is not None and trace.text_was_chosen and text != "all":
        raise RanktraceError(f"{trace.path} was cut to size with text in its findings; bundle the trace itself")
    if trace.carried is not None and trace.losses_were_chosen and not losses:
        raise RanktraceError(f"{trace.path} was cut to size with losses in its findings; bundle the trace itself")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".ranktrace-") as scratch:
            with open(Path(scratch, "bundle.zip"), "w+b") as file:
                bundle = _Writing(trace, text, losses, limit, on_step).write(file)
            os.replace(file.name, path)
    except OSError as error:
        raise RanktraceError(f"cannot write {path}: {error.strerror}") from None
    return bundle
