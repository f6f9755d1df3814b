"""`ranktrace record`. It runs beside the job and not in it, and needs only the standard library."""


class LaunchError(Exception):
    """The job was not started. The message names the cause."""
