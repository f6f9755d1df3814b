"""Writes all that is queued where a worker has finished, because a launcher may kill it with no warning."""

from ranktrace.capture.probes import WRITE_SECONDS
from ranktrace.capture.written import read_written
from ranktrace.format.events import Resting
from ranktrace.runtime.recording import Recording


def rest(recording: Recording) -> None:
    if recording.is_open:
        read_written(recording)
        recording.event(Resting())
        recording.write_now(WRITE_SECONDS)
