"""How work is divided. These change time and memory, and never a finding."""

PIECE_ROWS = 2**20  # that one task holds
SHARE_BYTES = 4 * 2**20  # of the trace's files, that one task reads; a rank's are never divided
HELD_BYTES = 256 * 2**20  # of blocks that stay in memory, before the rest go to files
STRETCH = 2**12  # neighbouring positions of a dataset, which go to one partition
MOST_PARTITIONS = 128  # at once; more would make as many tiny reads, so large ones are divided again
MOST_THREADS = 4  # each holds a task's rows, and Python's lock leaves little to gain from more
