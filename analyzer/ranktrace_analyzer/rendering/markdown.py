"""Reports as Markdown, to paste into an issue. Recorded text cannot become markup, a link or a mention."""

import re
from collections.abc import Callable, Iterable, Sequence

import click

from ranktrace.settings import __version__
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.report import Checked
from ranktrace_analyzer.findings.wording import count_of, printable
from ranktrace_analyzer.rendering.text import render_finding, skipped_by_reason, summary_line

# GitHub takes 65,536 characters. Each part has its own room, so that many findings cannot push out the doubts.
_ROOM_FOR_WITNESSES, _ROOM_FOR_LIST, _LONGEST_LINE = 28_000, 8_000, 600

_PIECES = re.compile(r"\(?`[^`]+`[,.;:)]*(?!\S)|\S+")
_QUOTED = re.compile(r"(\(?)`([^`]+)`([,.;:)]*)")
_PUNCTUATED = re.compile(r"(\(?)(.+?)([,.;:)]*)")
_PLAIN_WORD = re.compile(r"""(?!.*(?:www\.|//|gh-\d|:\S))(?:[^\W_]|[-,.;:()'"%/=+?])+""", re.IGNORECASE)


def _fence_for(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _piece(found: re.Match[str]) -> str:
    if _PLAIN_WORD.fullmatch(found[0]):
        return found[0]
    parts = _QUOTED.fullmatch(found[0]) or _PUNCTUATED.fullmatch(found[0])
    before, code, after = parts.groups() if parts else ("", found[0], "")
    fence, space = _fence_for(code, 1), " " if "`" in code else ""
    return f"{before}{fence}{space}{code}{space}{fence}{after}"


def inline(text: str) -> str:
    """Any word that is not plain becomes code. A backslash would not do: GitHub still links `\\@name` and `\\#1`."""
    text = printable(text).strip()
    return _PIECES.sub(_piece, text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]} ...")


def _headline(finding: Finding) -> str:
    return f"**{finding.severity}** {inline(f'`{finding.rule}`')}: {inline(finding.message)}"


def _in_full(finding: Finding, attempts: int) -> str:
    body = click.unstyle(render_finding(finding, attempts)).partition("\n")[2]
    fence = _fence_for(body, 3)
    return _headline(finding) + (f"\n\n{fence}text\n{body}\n{fence}" if body else "")


def fitting[Block: str](blocks: Iterable[Block], room: int) -> list[Block]:
    """The first blocks that fit in so many bytes. Those after them are never made."""
    found = []
    for block in blocks:
        if (room := room - len(block.encode()) - 3) < 0:
            break
        found.append(block)
    return found


def _bullets[Entry](entries: Sequence[Entry], render: Callable[[Entry], str]) -> str:
    shown = fitting(map(render, entries), _ROOM_FOR_LIST)
    more = [f"and {len(entries) - len(shown):,} more"] if len(shown) < len(entries) else []
    return "\n".join(f"- {entry}" for entry in [*shown, *more])


def render_markdown(report: Checked) -> str:
    blocks = [f"### ranktrace: {report.verdict} ({summary_line(report)})"]
    full = fitting((_in_full(finding, report.attempts) for finding in report.findings), _ROOM_FOR_WITNESSES)
    blocks += full
    if rest := report.findings[len(full) :]:
        blocks += [f"{count_of(len(rest), 'finding')} in brief:", _bullets(rest, _headline)]
    if report.seen:
        blocks += ["**Seen**", _bullets(report.seen, inline)]
    if report.doubts:
        blocks += ["**Incomplete**", _bullets(report.doubts, inline)]
    sections = {
        "Verified": [f"`{each.rule}`: {statement}" for each in report.rules for statement in each.verified],
        "Not checked": [f"{', '.join(rules)}: {why}" for why, rules in skipped_by_reason(report).items()],
    }
    for title, entries in sections.items():
        if entries:
            opened = " open" if title == "Verified" and not report.faults else ""
            blocks.append(f"<details{opened}><summary>{title}</summary>\n\n{_bullets(entries, inline)}\n\n</details>")
    remarks = inline(" ".join(report.remarks))
    return "\n\n".join([*blocks, f"<sub>Checked by ranktrace {__version__}. {remarks}".rstrip() + "</sub>"])
