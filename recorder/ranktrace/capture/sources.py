"""Notes the user's data files, and keeps enough of each row's text to tell which sample it became.

That works whatever lies between the file and the loader: maps, wrappers, splits and packers.
"""

import contextlib
import csv
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ranktrace.capture.conversations import roles_of
from ranktrace.format.arrow import build_from_rows
from ranktrace.format.events import Root, Source, TokenizerFolder
from ranktrace.runtime.recording import Recording

DATA_SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv")
TOKENIZER_SUFFIXES = (".json", ".txt", ".model")
MOST_FILES = 256
MOST_BYTES, MOST_ROWS = 64 * 2**20, 200_000  # of all files together, and of each map
LARGEST_ARRAY = 32 * 2**20  # it is held whole
FEWEST_ROWS = 8  # a file with fewer holds settings, and perhaps secrets
SHORTEST_TEXT, KEPT_CHARACTERS, KEPT_TEXTS = 8, 40, 6
_ROWS_A_BATCH = 4096
_BETWEEN_ROWS = re.compile(r"[\s,\[]*")

Row = tuple[int, int, Any]  # its number, its line and its value


class Opened:
    """The files that may be data or lie beside a tokenizer, in the order in which the job opened them."""

    def __init__(self) -> None:
        self.paths: dict[str, None] = {}
        self.waiting: list[tuple[str, Root | None]] = []
        self.bytes_left, self.rows_left = MOST_BYTES, MOST_ROWS
        self.tokenizer_folder: str | None = None

    def add(self, path: str) -> None:
        if path not in self.paths and len(self.paths) < MOST_FILES:
            self.paths[path] = None
            if path.endswith(DATA_SUFFIXES):
                self.waiting.append((path, None))
            folder = os.path.dirname(path)
            if path.endswith(TOKENIZER_SUFFIXES) and os.path.isfile(os.path.join(folder, "tokenizer.json")):
                self.tokenizer_folder = folder

    def link(self, paths: list[str], root: Root) -> None:
        """A library has read these files into one dataset."""
        self.paths |= dict.fromkeys(paths)
        linked = {os.path.realpath(path) for path in paths}
        self.waiting = [(path, own) for path, own in self.waiting if own or os.path.realpath(path) not in linked]
        self.waiting += [(path, root) for path in paths]


def _json_array(text: str) -> Iterator[Row]:
    decoder, at, line = json.JSONDecoder(), 0, 1
    for number in itertools.count():
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        if text[start : start + 1] != "{":
            return
        value, end = decoder.raw_decode(text, start)
        yield number, (line := line + text.count("\n", at, start)), value
        at, line = end, line + text.count("\n", start, end)


def _rows_of(path: str) -> Iterator[Row]:
    is_table = path.endswith((".csv", ".tsv"))
    with open(path, encoding="utf-8-sig", newline="" if is_table else "\n") as file:
        if is_table:
            reader = csv.reader(file, delimiter="\t" if path.endswith(".tsv") else ",")
            names, numbers = next(reader, []), itertools.count()
            line = reader.line_num + 1
            for cells in reader:
                if cells:
                    yield next(numbers), line, dict(zip(names, cells))
                line = reader.line_num + 1
            return
        is_array = not path.endswith("l") and file.read(256).lstrip().startswith("[")
        file.seek(0)
        if not is_array:
            lines = ((line, text) for line, text in enumerate(file, 1) if not text.isspace())
            yield from ((number, line, json.loads(text)) for number, (line, text) in enumerate(lines))
        elif os.path.getsize(path) <= LARGEST_ARRAY:
            yield from _json_array(file.read())


def _holds_turns(text: str) -> bool:
    """A table may keep the turns of a chat as JSON."""
    with contextlib.suppress(ValueError):
        return roles_of(turns if type(turns := json.loads(text)) is list else [turns]) is not None
    return False


def _add_texts(value: Any, key: str, found: list[tuple[str, str]]) -> None:
    if type(value) is str:
        if value.startswith(('{"', '[{"')) and _holds_turns(value):
            _add_texts(json.loads(value), key, found)
        elif len(value := value.strip()) >= SHORTEST_TEXT:
            found.append((key, value))
    elif type(value) is dict:
        for name, item in value.items():
            _add_texts(item, name, found)
    elif type(value) is list and value and type(value[0]) in (str, dict, list):
        for item in value:
            _add_texts(item, key, found)


def _ends_of(source: int, row: Row) -> Iterator[tuple[Any, ...]]:
    number, line, value = row
    texts: list[tuple[str, str]] = []
    _add_texts(value, "", texts)
    del texts[KEPT_TEXTS // 2 : -(KEPT_TEXTS // 2)]
    for key, text in texts or [("", "")]:
        yield source, number, line, key, text[:KEPT_CHARACTERS]
        if len(text) > KEPT_CHARACTERS:
            yield source, number, line, key, text[-KEPT_CHARACTERS:]


def record_rows(recording: Recording, rows: Iterable[Row], name: str | None, root: Root | None, most: int) -> Source:
    """Its `rows` are None unless all were read: a text that seems to be one row's alone may be a later one's too."""
    source, count, rows = Source(recording.number("source"), name, None, root), 0, iter(rows)
    # A file may be no data, or broken, or gone.
    with contextlib.suppress(OSError, ValueError, RecursionError, csv.Error):
        while (chunk := list(itertools.islice(rows, _ROWS_A_BATCH))) and count + len(chunk) <= most:
            if (count := count + len(chunk)) >= FEWEST_ROWS or root is not None:
                batch = build_from_rows("sources", [end for row in chunk for end in _ends_of(source.id, row)])
                recording.put(("sources", batch), batch.nbytes)
        source.rows = count if not chunk and count >= (1 if root else FEWEST_ROWS) else None
    if source.rows or (name and root):
        recording.event(source)
    return source


def _size_of(path: str) -> int:
    """0 for what is no regular file: to read a pipe would take its rows from the job."""
    return os.path.getsize(path) if os.path.isfile(path) else 0


def record_files(recording: Recording, has_tokenizer: bool) -> None:
    """Of those opened since the last call. With no tokenizer, only a dataset's index can lead to a row."""
    opened = recording.notes(Opened)
    if not has_tokenizer and opened.tokenizer_folder and recording.is_new("tokenizer folder"):
        _record_tokenizer(recording, opened.tokenizer_folder)
    waiting, opened.waiting = opened.waiting, []
    for path, root in waiting:
        if root is None and not has_tokenizer and not opened.tokenizer_folder:
            opened.waiting.append((path, root))
            continue
        is_read = path.endswith(DATA_SUFFIXES) and 0 < (size := _size_of(path)) <= opened.bytes_left
        source = record_rows(
            recording, _rows_of(path) if is_read else (), os.path.basename(path), root, opened.rows_left
        )
        if source.rows:
            opened.bytes_left, opened.rows_left = opened.bytes_left - size, opened.rows_left - source.rows


def _record_tokenizer(recording: Recording, folder: str) -> None:
    texts = []
    for name in ("tokenizer.json", "tokenizer_config.json"):
        if not 0 < _size_of(path := os.path.join(folder, name)) <= LARGEST_ARRAY:
            return
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            texts.append(file.read())
    recording.event_when_open(TokenizerFolder(*texts))
