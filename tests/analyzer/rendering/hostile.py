"""A report in which every recorded string is the same text, and the largest report that a page must hold."""

from ranktrace_analyzer.checking.checker import Report, RuleResult
from ranktrace_analyzer.findings.evidence import Coverage, Lines, Order, Strip, Table, Token
from ranktrace_analyzer.findings.outcomes import Finding, Skipped, Verified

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
