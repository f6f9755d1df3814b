"""What a default bundle may hold of a column or of an event's key. Each declares one of these; there is no default."""

from enum import Enum


class Privacy(Enum):
    PUBLIC = "kept"
    TIME = "counted from the start of the run"
    RENAMED = "renamed; equal values stay equal"
    REDUCED = "reduced to structure"  # by the analyzer's function for that column or key; with none, it is left out
    DIGEST = "0, or a number that tells only which sample it is"
    PRIVATE = "left out"
