"""A report as one HTML page that needs no network. Every value is escaped, and the page's policy is the second lock."""

import base64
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
from ranktrace_analyzer.rendering import html_evidence
from ranktrace_analyzer.rendering.markdown import fitting, render_markdown
from ranktrace_analyzer.rendering.text import finding_notes, skipped_by_reason, summary_line

_TEMPLATES = Path(__file__).with_name("templates")
_ROOM_FOR_FINDINGS, _MOST_ENTRIES, _LONGEST_TEXT = 800_000, 200, 1000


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
    return environment


def _inlined(name: str) -> dict[str, str]:
    """A file of our own, and the hash by which the policy allows it and nothing else."""
    text = (_TEMPLATES / name).read_text(encoding="utf-8")
    return {"text": Markup(text), "hash": base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}


def render_html(report: Checked, overview: Overview, holds_text: bool) -> str:
    """`holds_text` says whether the report and the overview come from anything but a redacted view."""
    environment = _environment()
    card = environment.get_template("finding.html")
    every_card = (
        Markup(card.render(finding=finding, number=number, attempts=report.attempts))
        for number, finding in enumerate(report.findings, 1)
    )
    return environment.get_template("report.html").render(
        report=report,
        summary=summary_line(report),
        cards=fitting(every_card, _ROOM_FOR_FINDINGS),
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
        style=_inlined("report.css"),
        script=_inlined("report.js"),
    )
