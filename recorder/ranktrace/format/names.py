"""The names of the files in a process's folder.

A table is one `.arrow` file. Where files cannot be appended to, its later bytes lie in parts, each named by the bytes
of the whole file that it holds after a copy of the schema. A journal file is named by the flushes of its first entry.
"""

import re
from typing import NamedTuple

JOURNAL = "journal"
SUFFIXES = (".arrow", ".arrows")

_RANGED = re.compile(r"(\w+)-(\d{1,18})-(\d{1,18})\.arrows")


class Ranged(NamedTuple):
    """A part of a table, or a journal file. Both are Arrow streams."""

    table: str
    start: int
    end: int

    @property
    def name(self) -> str:
        return f"{self.table}-{self.start}-{self.end}.arrows"


def table_name(table: str) -> str:
    return f"{table}.arrow"


def parse_ranged(name: str) -> Ranged | None:
    found = _RANGED.fullmatch(name)
    ranged = found and Ranged(found[1], int(found[2]), int(found[3]))
    return ranged if ranged and ranged.start < ranged.end and ranged.name == name else None
