"""The one error that users see: a reason in a line, with no traceback."""


class RanktraceError(Exception):
    """A trace cannot be read, or a request cannot be met. The message names the cause."""


class NoStepsError(RanktraceError):
    """A run has none of the steps that were asked for."""


class NoRecordingError(RanktraceError):
    """A folder holds nothing to read. A job may be about to write to it."""


class EmptyTraceError(NoRecordingError):
    """A command was recorded, and did nothing that the recorder watches. That is inconclusive, not unreadable."""
