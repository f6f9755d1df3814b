"""The files of one process, which a running job may be changing.

Its rows are in *pieces*, each of which a `flush` event vouches for, and after the last piece in a journal. Pieces never
change. The journal is deleted once a piece has replaced it, so it is read into memory when the process is opened.
"""
