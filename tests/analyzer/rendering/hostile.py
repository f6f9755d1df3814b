"""A report in which every recorded string is the same text, and the largest report that a page must hold."""

import numpy as np
import polars as pl

from ranktrace_analyzer.checking.checker import Report, RuleResult
from ranktrace_analyzer.findings.evidence import Coverage, Lines, Order, Strip, Table, Token
from ranktrace_analyzer.findings.outcomes import Finding, Skipped, Verified
from ranktrace_analyzer.findings.timeline import EpochSpan, Mark, Passage, Sample, Start, StepDetail, Timeline
from ranktrace_analyzer.showing.pictures import rank_groups
from ranktrace_analyzer.showing.timeline.grid import MOST_ROWS, lane_of, lay_out
from ranktrace_analyzer.showing.timeline.whole import KEPT_STEPS, spread

MARKUP = (
    '"\'></textarea></title></svg></pre><script>document.title = "ran"</script><img src=x onerror=alert(1)>'
    "<b id=planted>"
    " `<i id=planted>` {{ 7 * 191 }} ```\n```\n# heading @someone #12 [a](b) ![c](d) </details> \x1b[31m \u202e \ud800"
)


def evidence_of(text):
    return [
        Table({text: [text, "user"]}, [0], text),
        Lines([text, "```", "~~~"]),
        Strip(text, [Token(text, text, True, True), Token(text, "user", repeat=9)], text),
        Order([0, 1, 2], [0, 0, -1, 7], 5, text, [1], text),
        Coverage(text, [1, 0, 0], [0, 1, 0], [0, 0, 0]),
    ]


def report_of(text):
    finding = Finding(text, "error", [0], text, [3], where=text, evidence=evidence_of(text), notes=[text], help=text)
    finding.rule = text
    result = RuleResult(text, "passed", [Verified(text, text, 1, 1)], [Skipped(text, text, text)])
    return Report([finding], [result], [text], [text], attempts=2, seen=[text])


def timeline_of(text):
    sample = Sample(text, 0, 0, 0.5, 1.0, [text], text, [Passage(evidence_of(text)[2], 10, 1)])
    detail, mark = StepDetail(0, 1, text, 1, 1, [sample]), Mark(0, 1, text, text, "error", 1)
    return Timeline([Start(1, 2, epochs=[EpochSpan(text, 1, 2)])], 0, 1, 2, ["rank 0"], [], None, [mark], [detail])


def huge_timeline(ranks=1024, steps=10**6, starts=100, every=997):
    """Of made-up values for one step in `every`. Rank 777 has a peak in the last step, and all samples are long."""
    size, random = steps // starts, np.random.default_rng(0)
    spans = [Start(first, first + size - 1, 1) for first in range(1, steps, size)]
    grids, cells = lay_out(spans, ranks), []
    for start, grid in zip(spans, grids):
        start.column, start.checkpoints = grid.column, list(range(start.first, start.last, grid.width))
        start.epochs = [EpochSpan(f"epoch {step}", step, step + grid.width - 1) for step in start.checkpoints]
        own = pl.select(rank=pl.int_range(ranks)).join(
            pl.select(step=pl.int_range(start.last, start.first - 1, -every)), how="cross"
        )
        value = pl.when(rank=777, step=steps).then(50.0).otherwise(pl.Series(random.lognormal(-9, 0.3, len(own))))
        cells.append(grid.cells(own.with_columns(value=value)))
    rows = rank_groups(ranks, MOST_ROWS)
    *lanes, waits = (lane_of(title, cells, len(rows), grids[-1].end) for title in ("loss", "norm", "tokens", "wait"))
    passage = Passage(Strip("", [Token(f"<{at}> ", "user", at // 8 % 2 == 0) for at in range(256)]), 8192, 4096)
    samples = [Sample(f"sample {10**9 + at}", 1023, size, 0.01, 2.5, [], "line 1 of a", [passage]) for at in range(12)]
    details = [StepDetail(at, step, "train", ranks, 8 * ranks, samples) for at, step in spread(spans)][:KEPT_STEPS]
    marks = [Mark(each.start, each.step, f"step {each.step}", "spike", "note") for each in details[:40]]
    return Timeline(spans, 0, grids[0].width, grids[-1].end, rows, lanes, waits, marks, details)


def huge_report(findings=700):
    evidence = [
        Strip("a row", [Token(f"word{at} ", "user", at % 2 == 0, at == 2500) for at in range(5000)]),
        Table({f"rank {rank}": list(map(str, range(200))) for rank in range(1024)}),
    ]
    found = [
        Finding(f"fault {number} " + "of many " * 40, ranks=list(range(1024)), evidence=evidence, rule="some-rule")
        for number in range(findings)
    ]
    results = [RuleResult("some-rule", "failed", [Verified(f"fact {number} " * 20) for number in range(2000)])]
    return Report(found, results, [f"doubt {number}" for number in range(2000)])
