"""A report as one HTML page that needs no network. Every value is escaped, and the page's policy is the second lock."""

import base64
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ranktrace.settings import __version__
from ranktrace_analyzer.findings import wording
from ranktrace_analyzer.findings.pictures import Overview
from ranktrace_analyzer.findings.report import Checked
from ranktrace_analyzer.findings.timeline import Timeline
from ranktrace_analyzer.rendering import html_evidence, html_timeline
from ranktrace_analyzer.rendering.markdown import fitting, render_markdown
from ranktrace_analyzer.rendering.text import finding_notes, skipped_by_reason, summary_line

_TEMPLATES = Path(__file__).with_name("templates")
_LARGEST_PAGE, _ROOM_FOR_FINDINGS = 1_900_000, 500_000  # in bytes
_MOST_ENTRIES, _LONGEST_TEXT = 200, 1000


def _shown(value: Any) -> Any:
    """Applied to all that a template prints, before it is escaped."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    text = wording.printable(value[: _LONGEST_TEXT + 1])
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} ..."


def _prose(text: str) -> Markup:
    """Escaped, with `code` set as code."""
    pieces = re.split("`([^`]+)`", _shown(str(text)))
    return Markup().join(Markup("<code>%s</code>") % piece if at % 2 else piece for at, piece in enumerate(pieces))


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"prose": _prose, "number": "{:,.0f}".format, "kind": lambda value: type(value).__name__}
    environment.globals |= {"draw": html_evidence, "words": wording, "notes_of": finding_notes, "most": _MOST_ENTRIES}
    environment.globals["chart"] = html_timeline
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def _inlined(*names: str) -> dict[str, str]:
    """Files of our own, and the hash by which the policy allows them and nothing else."""
    text = "\n".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in names)
    return {"text": Markup(text), "hash": base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}


def render_html(report: Checked, overview: Overview, timeline: Timeline | None, holds_text: bool) -> str:
    """`holds_text` says whether they come from anything but a redacted view."""
    environment = _environment()
    card, step = environment.get_template("finding.html"), environment.get_template("step.html")
    marks = {mark.finding: mark for mark in timeline.marks} if timeline else {}
    every_card = (
        Markup(card.render(finding=finding, number=number, attempts=report.attempts, mark=marks.get(number)))
        for number, finding in enumerate(report.findings, 1)
    )
    page = functools.partial(
        environment.get_template("report.html").render,
        report=report,
        summary=summary_line(report),
        cards=fitting(every_card, _ROOM_FOR_FINDINGS),
        timeline=timeline,
        with_losses=overview.with_losses,
        facts=overview.facts,
        versions=overview.versions,
        pictures=overview.pictures,
        more_loaders=overview.more_loaders,
        is_excerpt=overview.is_excerpt,
        verified=[(result.rule, statement) for result in report.rules for statement in result.verified],
        skipped=list(skipped_by_reason(report).items()),
        markdown=Markup.escape(render_markdown(report)),
        holds_text=holds_text,
        version=__version__,
        style=_inlined("report.css", "timeline.css"),
        script=_inlined("report.js", "chart.js", "steps.js"),
    )
    # The samples of steps take the room that all else leaves.
    steps = (Markup(step.render(detail=each, timeline=timeline)) for each in (timeline.details if timeline else ()))
    return page(steps=fitting(steps, _LARGEST_PAGE - len(page(steps=[]).encode())))
