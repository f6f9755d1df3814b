"""Each kind of evidence as lines of plain text."""

import itertools

from ranktrace_analyzer.findings.evidence import HIDDEN, Coverage, Evidence, Lines, Order, Strip, Table, Token
from ranktrace_analyzer.findings.wording import printable

WIDTH = 116
_ORDER_COLUMNS = 16


def _table(table: Table) -> list[str]:
    rows = [[printable(cell) for cell in (label, *cells)] for label, cells in table.rows.items()]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)) for row in rows]
    marked = {column + 1 for column in table.marked}
    marks = "".join(
        ("^" if at in marked else " ") * width + ("^^" if {at, at + 1} <= marked else "  ")
        for at, width in enumerate(widths)
    )
    last = f"{marks.rstrip()} {printable(table.caption)}" if marks.strip() else printable(table.caption)
    return [*lines, last] if last else lines


def _order(order: Order) -> list[str]:
    start = max(0, min(order.marked, default=0) - _ORDER_COLUMNS // 2)
    shown = range(start, min(start + _ORDER_COLUMNS, max(len(order.actual), len(order.expected))))

    def cells(samples: list[int]) -> list[str]:
        return ["-" if at >= len(samples) else "?" if samples[at] < 0 else str(samples[at]) for at in shown]

    rows = {"row": [str(order.first_row + at) for at in shown], "expected": cells(order.expected)}
    return _table(Table(rows | {order.label: cells(order.actual)}, [at - start for at in order.marked], order.caption))


def token_text(token: Token) -> str:
    text = printable(token.text)
    return f"{text}({token.repeat:,} tokens)" if token.repeat > 1 else text


def _strip(strip: Strip) -> list[str]:
    """One block a turn. Under the text, `=` is a trained token and `^` a marked one."""
    lines = [printable(strip.title)] if strip.title else []
    margin = max((len(printable(token.role)) for token in strip.tokens), default=0)
    room = WIDTH - margin - 8
    last_marked = None
    for role, tokens in itertools.groupby(strip.tokens, lambda token: token.role):
        pieces: list[tuple[str, Token]] = []
        for token in tokens:
            if pieces and token.text == pieces[-1][1].text == HIDDEN:
                pieces.append((" ", Token(" ")))
            pieces.append((token_text(token), token))
        text = "".join(piece for piece, _ in pieces)
        trained = "".join(("=" if token.trained else " ") * len(piece) for piece, token in pieces)
        marked = "".join(("^" if token.marked else " ") * len(piece) for piece, token in pieces)
        for start in range(0, len(text), room):
            lead = (printable(role) if start == 0 else "").ljust(margin) + ("  " if margin else "")
            lines.append(lead + text[start : start + room])
            for under in (trained[start : start + room], marked[start : start + room]):
                if under.strip():
                    lines.append(" " * len(lead) + under.rstrip())
                    last_marked = len(lines) - 1 if "^" in under else last_marked
    if last_marked is not None:
        lines[last_marked] += f" {printable(strip.caption)}"
    elif strip.caption:
        lines.append(printable(strip.caption))
    return [*lines, "(= trained)" if any(token.trained for token in strip.tokens) else "(nothing here is trained)"]


def _coverage(coverage: Coverage) -> list[str]:
    bins = zip(coverage.never, coverage.once, coverage.more)
    bar = "".join("*" if never and more else "." if never else "+" if more else "#" for never, _, more in bins)
    legend = f"# once: {sum(coverage.once):,}   + more often: {sum(coverage.more):,}   . never: {sum(coverage.never):,}"
    return [printable(coverage.title), bar, legend + ("   * some of both" if "*" in bar else "")]


def render_evidence(evidence: Evidence) -> list[str]:
    match evidence:
        case Table():
            return _table(evidence)
        case Order():
            return _order(evidence)
        case Strip():
            return _strip(evidence)
        case Coverage():
            return _coverage(evidence)
        case Lines():
            return [printable(line) for line in evidence.lines]
