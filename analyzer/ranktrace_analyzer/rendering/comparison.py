"""A comparison as text and as JSON."""

import dataclasses
from typing import Any

import click

from ranktrace_analyzer.findings.differences import Compared, Difference
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.wording import agree, count_of, printable
from ranktrace_analyzer.rendering.as_json import evidence_as_json
from ranktrace_analyzer.rendering.text import render_finding, render_section
from ranktrace_analyzer.rendering.text_evidence import render_evidence

_COLOURS = {"equal": "green", "different": "red", "inconclusive": "yellow"}
_LONGEST_SETTING = 40


def _difference(each: Difference) -> str:
    body = render_finding(Finding("", where=each.where, evidence=each.evidence, notes=each.notes)).splitlines()[1:]
    return "\n".join([f"{click.style(f'differs[{each.aspect}]', 'red', bold=True)}: {printable(each.message)}", *body])


def _value(value: Any) -> str:
    text = "-" if value is None else str(value)
    return text if len(text) <= _LONGEST_SETTING else f"...{text[3 - _LONGEST_SETTING :]}"


def _summary(comparison: Compared) -> str:
    if comparison.differences:
        places = (each.where for each in comparison.differences if each.where)
        step = comparison.first_step
        where = f"step {step}" if step is not None else next(places, None)
        differences = count_of(len(comparison.differences), "difference")
        return f"{differences}; the runs part at {where}" if where else differences
    summary = "no difference in the data" if comparison.losses else "no difference"
    if comparison.not_compared or comparison.doubts:
        summary += " that could be compared" if comparison.losses else " in what could be compared"
    if settings := len(comparison.settings):
        summary += f", though {count_of(settings, 'setting')} {agree(settings, 'differs', 'differ')}"
    if comparison.losses:
        summary += f"; the losses part at step {comparison.losses.step}"
    return summary


def render_comparison(comparison: Compared, colour: bool = False) -> str:
    blocks = [_difference(each) for each in comparison.differences]
    if comparison.losses:
        blocks.append(render_section("Losses", [comparison.losses.message]))
    if comparison.settings:
        rows = {"": ["A", "B"]} | {each.name: [_value(each.a), _value(each.b)] for each in comparison.settings}
        lines = (f"  {line}".rstrip() for line in render_evidence(Table(rows)))
        blocks.append("\n".join([click.style("Settings that differ", bold=True), *lines]))
    sections = {"The same": comparison.same, "Not compared": comparison.not_compared, "Incomplete": comparison.doubts}
    blocks += [render_section(title, entries) for title, entries in sections.items() if entries]
    verdict = click.style(comparison.verdict, _COLOURS[comparison.verdict], bold=True)
    text = "\n\n".join([*blocks, f"{verdict}: {printable(_summary(comparison))}"])
    return text if colour else click.unstyle(text)


def comparison_as_json(comparison: Compared) -> dict[str, Any]:
    differences = [vars(each) | {"evidence": evidence_as_json(each.evidence)} for each in comparison.differences]
    head = {"verdict": comparison.verdict, "first_step": comparison.first_step}
    return head | dataclasses.asdict(comparison) | {"differences": differences}
