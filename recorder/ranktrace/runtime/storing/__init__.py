"""Keeps one process's rows on disk. Only the writer's thread runs this.

A flush appends one entry to a journal, so that a kill loses little. Its rows also stay in memory, `pending`, until
there are enough for a *piece*: one compressed record batch at the end of each table's file, and last of all a `flush`
event that vouches for them. Tables are only ever appended to, and a journal is deleted well after a piece has replaced
it, so a reader finds each row exactly once at any moment.
"""
