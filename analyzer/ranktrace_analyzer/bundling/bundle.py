"""Makes a bundle: whole if it fits, and otherwise with the full run's findings and the batches around them."""

import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from ranktrace.format.tables import FORMAT_VERSION
from ranktrace_analyzer.bundling.archive import Cut, TooLargeError, write_archive
from ranktrace_analyzer.bundling.events import KEPT_KEYS
from ranktrace_analyzer.bundling.redaction import Redaction
from ranktrace_analyzer.bundling.selection import Selection, samples_in_findings
from ranktrace_analyzer.checking import Report, check_runs
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings import MOST_SAMPLES
from ranktrace_analyzer.rendering.as_json import report_as_json
from ranktrace_analyzer.rules import built_in_rules
from ranktrace_analyzer.run import Run
from ranktrace_analyzer.trace import Trace
from ranktrace_analyzer.wording import count_of

DEFAULT_LIMIT = 25_000_000  # what GitHub takes as an attachment
_FEWEST_BYTES_A_SAMPLE = 4

Text = Literal["none", "findings", "all"]


@dataclass
class Bundle:
    size: int
    text: Text
    text_samples: int  # how many samples' text it holds, under `findings`
    left_out: str | None  # set if it was cut to size


def _runs_to_keep(trace: Trace) -> list[Run]:
    """A run that loaded a checkpoint is judged against the one that saved it, so that one comes too."""
    first = trace.attempts[0]
    saving = [run for run in first.earlier if run.events("checkpoint")] if first.events("restore") else []
    return [*saving[-1:], *trace.attempts]


def _cuts(runs: list[Run], report: Report) -> Iterator[tuple[Cut, int]]:
    """Ever smaller selections, each with how many samples of a finding it keeps."""
    most_kinds = {*KEPT_KEYS, "tokenizer-file"}
    for most, kinds in ((50, most_kinds), (3, most_kinds - {"loss", "random", "result", "metric"})):
        yield Cut(samples_in_findings(runs, report.findings, most, 2), kinds), most
    yield Cut(Selection(), {"process", "end"}), 0


def _write(file: IO[bytes], trace: Trace, text: Text, limit: int | None, on_step: Callable[[str], None]) -> Bundle:
    kept_text = Selection(everything=text == "all")
    if text == "findings":
        kept_text = samples_in_findings(trace.attempts, trace.check(on_rule=on_step).findings, MOST_SAMPLES, None)
    redaction = Redaction(_runs_to_keep(trace), kept_text)
    manifest: dict[str, Any] = {"format": FORMAT_VERSION, "text": text}
    batches = [run.table("batches", "samples")["samples"] for run in trace.attempts]
    samples = int(sum(each.cast(int).sum() for each in batches))
    if trace.carried is not None:
        manifest["cut"] = trace.carried
    if limit is None or samples * _FEWEST_BYTES_A_SAMPLE <= limit:
        try:
            write_archive(file, redaction, manifest, limit, None, on_step)
            return Bundle(file.tell(), text, kept_text.samples, trace.carried and trace.carried["left_out"])  # type: ignore[arg-type]
        except TooLargeError:
            pass
    if trace.carried is not None:
        raise RanktraceError(f"{trace.path} was already cut to size; make a smaller bundle from the trace itself")
    # Checked as redacted, so that the findings quote nothing that the bundle may not hold.
    runs = redaction.runs[-len(trace.attempts) :]
    report = check_runs(runs, list(built_in_rules().values()), on_rule=on_step)
    whole = f"{count_of(sum(map(len, batches)), 'batch')} and {count_of(samples, 'delivery', 'deliveries')}"
    for cut, most in _cuts(runs, report):
        kept = f"only the batches that hold the first {most} samples of each finding" if cut.batches.has_any else "none"
        left_out = f"of the run's {whole}, it keeps {kept}"
        manifest["cut"] = {"left_out": left_out, "report": report_as_json(report)}
        try:
            write_archive(file, redaction, manifest, limit, cut, on_step)
            return Bundle(file.tell(), text, kept_text.samples, left_out)
        except TooLargeError:
            pass
    raise RanktraceError(f"even the findings alone take more than {limit:,} bytes; raise --max-size")


def write_bundle(
    trace: Trace,
    path: Path,
    text: Text = "none",
    limit: int | None = DEFAULT_LIMIT,
    on_step: Callable[[str], None] = lambda step: None,
) -> Bundle:
    """The file appears whole or not at all."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".ranktrace-") as scratch:
            with open(Path(scratch, "bundle.zip"), "w+b") as file:
                bundle = _write(file, trace, text, limit, on_step)
            os.replace(file.name, path)
    except OSError as error:
        raise RanktraceError(f"cannot write {path}: {error.strerror}") from None
    return bundle
