"""The job's side of `ranktrace preflight`, and the only part of this package that changes a run.

`stopping` decides when training has gone far enough, and takes the training thread over. `reading` then reads the rest
of the data, and `ending` waits for the other ranks and for the command to end them all. `record` runs none of it.
"""
