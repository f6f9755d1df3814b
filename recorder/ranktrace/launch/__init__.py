"""`ranktrace record`. It runs beside the job and not in it, and loads none of the recorder's libraries."""


class LaunchError(Exception):
    """The job was not started. The message names the cause."""
