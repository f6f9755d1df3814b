"""The one error that users see: a reason in a line, with no traceback."""


class RanktraceError(Exception):
    """A trace cannot be read, or a request cannot be met. The message names the cause."""
