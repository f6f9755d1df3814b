"""Writes the pages that are made from the code: `make docs`."""

from dataclasses import is_dataclass
from pathlib import Path
from typing import get_args

import pyarrow as pa

from ranktrace.format.events import EVENTS
from ranktrace.format.tables import FORMAT_VERSION, TABLES, Privacy
from ranktrace_analyzer.reading.keys import keys_of
from ranktrace_analyzer.rules import built_in_rules
from traces.cases import examples

FOLDER = Path(__file__).parent
NOTICE = "<!-- Made by `make docs`. Edit {source}, not this page. -->\n"

LAYOUT = f"""\
# Trace format

This is format {FORMAT_VERSION}. A trace or bundle that one release wrote opens in every later one. It is only data,
Arrow and JSON, and nothing in it is ever run.

The reader finds columns by name. It reads an optional column that a file lacks as nulls, and passes over columns,
tables, events and keys that it does not know. Format 1 differs in that `part` is an int16, and `special` includes
`endings`; both are converted as they are read. [Bundles](bundles.md) says what the last column of each table means.

```
run/
  launch-<id>.json          one for each `ranktrace record`: when it began, and its exit status
  launch-<id>.ended.json    holds that status instead, on a mount that cannot rename
  rank-0-<id>/              one folder for each process
    events.arrow            one file for each table
    samples.arrow
    samples-A-B.arrows      on a mount that cannot append: the schema, and bytes A to B of samples.arrow
    journal-A-B.arrows      while the process runs, or if it was killed: its latest rows
  process-<id>/             a process that is no rank, such as a launcher
```

Processes share no file and take no lock. The reader finds each `events.arrow`, whatever its folder is called, and takes
the rank from its `process` event. A bundle is a zip with the same files and a `bundle.json`.

An `.arrow` file is an Arrow IPC file with zstd compression. One that was closed opens in polars, DuckDB or pandas. One
that was not has no footer, and reads as an Arrow stream from byte 8. An `.arrows` file is an Arrow stream.
[Disk](disk.md#reading-the-files-yourself) has examples.

- A **piece** is record batches at the end of each table's file, and then a `piece` and a `flush` event. The reader
  stops at the last `flush` whose sizes all files reach, so a cut anywhere leaves a consistent beginning.
- The **journal** holds the flushes after the last piece, one record batch an entry. Its columns are `table` and `data`,
  which holds that table's rows as an Arrow stream. An entry ends with a `flush` row, whose `data` is JSON with `time`
  and `resting`. A file's first entry holds flushes A to B, without B, and each later entry holds one more. The reader
  begins at the last piece's `flushes`, takes the file with that A and the greatest B, and goes on from where it ends.
  Other journal files have been replaced.
- **Checksums** are in the custom metadata `checksums`: `xxh3:` and two XXH3-64 digests in hex. A record batch's second
  is of its body. Its first is of the schema's message and then its own prefix and metadata, without the tag and those
  digits. The footer has one likewise, and the schema holds zeros. A file with none is read unchecked.

A **sample** is a dataset and a root index in it, after any subsets and concatenations. Each delivery also has a digest
of its content, because either alone misleads: ranks that order a file list differently have perfect indices over
repeated data, and augmentation gives one sample many digests. A **pass** is one iteration of a loader on one rank. A
**step** is an optimizer step, [numbered as on the job's loss curve](layouts.md#steps). Images, audio and
logits are digested and never stored.
"""


def _type_name(kind):
    return f"list of {kind.value_type}" if pa.types.is_list(kind) else str(kind)


def _parts(hint):
    """The declared parts inside a type."""
    if is_dataclass(hint):
        yield hint
        for key in keys_of(hint).values():
            yield from _parts(key.type)
    for inner in get_args(hint):
        yield from _parts(inner)


def _keys_by_privacy(declaration):
    """A cell for each of what is kept, what is changed and what is left out."""
    cells = {Privacy.PUBLIC: [], Privacy.REDUCED: [], Privacy.PRIVATE: []}
    for name, key in keys_of(declaration).items():
        privacy = Privacy.PRIVATE if key.privacy is Privacy.LOSS else key.privacy
        cells.get(privacy, cells[Privacy.REDUCED]).append(name if key.is_required else f"{name}?")
    return " | ".join(", ".join(names) for names in cells.values())


def trace_format():
    lines = [NOTICE.format(source="recorder/ranktrace/format/ or docs/generate.py"), LAYOUT]
    for name, table in TABLES.items():
        lines += [f"## {name}\n", table.about, "\n| Column | Type | Meaning | In a bundle |\n|---|---|---|---|"]
        for own, column in table.columns.items():
            lines.append(f"| `{own}` | {_type_name(column.type)} | {column.about} | {column.privacy.value} |")
        lines.append("")
    heads = "Keys that a bundle keeps | Reduces or renames | Leaves out |"
    lines += [
        "## Event kinds\n",
        "A key with `?` may be absent. A bundle holds `scoring`, `gradients`, `unstepped`, `attention`, `contrast` and "
        "`mixture` events only with `--losses`, and then whole.\n",
        f"| Kind | Meaning | {heads}\n|---|---|---|---|---|",
    ]
    lines += [f"| `{kind}` | {each.__doc__} | {_keys_by_privacy(each)} |" for kind, each in EVENTS.items()]
    parts = dict.fromkeys(part for each in EVENTS.values() for part in _parts(each) if part not in EVENTS.values())
    lines += ["\nSome keys hold objects of these kinds:\n", f"| Object | {heads}\n|---|---|---|---|"]
    lines += [f"| {part.__name__} | {_keys_by_privacy(part)} |" for part in parts]
    return "\n".join(lines) + "\n"


def rule_page(rule):
    source = f"analyzer/{rule.check.__module__.replace('.', '/')}.py"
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
