"""The recording and its writer, the guard around the recorder's own faults, and the way to wrap a function."""
