"""The one error that users see: a reason in a line, with no traceback."""


class RanktraceError(Exception):
    """A trace cannot be read, or a request cannot be met. The message names the cause."""


class EmptyTraceError(RanktraceError):
    """A command was recorded, and did nothing that the recorder watches. That is inconclusive, not unreadable."""
