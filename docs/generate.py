"""Writes the pages that are made from the code: `make docs`."""

from pathlib import Path

import pyarrow as pa

from ranktrace.schema import EVENTS, FORMAT_VERSION, TABLES
from ranktrace_analyzer.reading.event_shapes import SHAPES
from ranktrace_analyzer.rules import built_in_rules
from traces.cases import examples

FOLDER = Path(__file__).parent
NOTICE = "<!-- Made by `make docs`. Edit {source}, not this page. -->\n"

LAYOUT = f"""\
# Trace format

This is format {FORMAT_VERSION}. A trace or bundle that one release wrote opens in every later one. It is only data,
Arrow and JSON, and nothing in it is ever run.

```
run/
  launch-<id>.json          one for each `ranktrace record`: when it began, and its exit status
  rank-0-<id>/events.arrow  one folder for each process, and in it one file for each table
  rank-0-<id>/samples.arrow
  process-<id>/             a process that is no rank, such as a launcher
```

Processes share no file and take no lock. Names mean nothing to the reader, which finds each `events.arrow` and takes
the rank from its `process` event. A bundle is a zip with the same files and a `bundle.json`.

Each file is an Arrow IPC file with zstd compression, appended to at least once a second. One that was closed opens in
polars, DuckDB or pandas. One that was cut off has no footer, and reads as an Arrow stream from byte 8. Every flush ends
with a `flush` event that gives the size of the other files, and the reader stops at the last flush that all files
reach, so a cut anywhere leaves a consistent beginning.

A **sample** is a dataset and a root index in it, after any subsets and concatenations. Each delivery also has a digest
of its content, because either alone misleads: ranks that order a file list differently have perfect indices over
repeated data, and augmentation gives one sample many digests. A **pass** is one iteration of a loader on one rank. A
**step** is an optimizer step, numbered as the training library numbers it, and otherwise from 1. Images, audio and
logits are digested and never stored.
"""


def _type_name(kind):
    return f"list of {kind.value_type}" if pa.types.is_list(kind) else str(kind)


def trace_format():
    lines = [NOTICE.format(source="recorder/ranktrace/schema.py or docs/generate.py"), LAYOUT]
    for name, table in TABLES.items():
        lines += [f"## {name}\n", table.metadata[b"about"].decode(), "\n| Column | Type | Meaning |\n|---|---|---|"]
        lines += [f"| `{each.name}` | {_type_name(each.type)} | {each.metadata[b'about'].decode()} |" for each in table]
        lines.append("")
    lines += ["## Event kinds\n", "A key with `?` may be absent.\n", "| Kind | Meaning | Keys |\n|---|---|---|"]
    lines += [f"| `{kind}` | {about} | {', '.join(SHAPES.get(kind, ()))} |" for kind, about in EVENTS.items()]
    return "\n".join(lines) + "\n"


def rule_page(rule):
    source = f"analyzer/ranktrace_analyzer/rules/{rule.name.replace('-', '_')}.py"
    shown = [f"[{each}](../../traces/{each}.txt)" for each in examples() if rule.name in each.finds]
    example = f"\n## Examples\n\n{', '.join(shown)}\n" if shown else ""
    return f"{NOTICE.format(source=source)}\n# {rule.name}\n\n{rule.about}\n{example}"


def rule_index(rules):
    rows = "".join(f"| [{rule.name}]({rule.name}.md) | {rule.summary} |\n" for rule in rules)
    return f"{NOTICE.format(source='the rules')}\n# Rules\n\n| Rule | Fault |\n|---|---|\n{rows}"


def pages():
    rules = built_in_rules().values()
    made = {FOLDER / "rules" / f"{rule.name}.md": rule_page(rule) for rule in rules}
    return made | {FOLDER / "rules" / "README.md": rule_index(rules), FOLDER / "trace-format.md": trace_format()}


if __name__ == "__main__":
    for stale in (FOLDER / "rules").glob("*.md"):
        stale.unlink()
    (FOLDER / "rules").mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
