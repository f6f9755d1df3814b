"""Traces each row of a final result back to the sample that it was computed from.

An evaluation is a list of rows, one for each delivery (`evaluated`). A *channel* gives each of them a digest: that of
a field of the batch, of a model's output, or of what was gathered (`channels`). A result is some *columns* of digests
(`columns`). A *match* says which evaluated row each row of a column is: the usual ways to merge ranks are tried first
(`arrangements`), and then each digest is looked up (`matching`). An *origin* is a result with its best match
(`origins`). `scope` sorts origins into whole results, one rank's shares, and those that cannot be judged.
"""
