"""Work on more rows than memory holds.

A long table is a list of slices of blocks (`pieces`), and a block lies in memory or in a temporary file (`scratch`).
Work is a function that is mapped over some pieces at a time, by the local cores (`workers`) or by Dask (`cluster`).
The caller merges the results. A join by sample id is two such maps: one deals the rows out, and one reads each share.
"""
