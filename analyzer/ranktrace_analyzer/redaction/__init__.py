"""A run as it may be shared: what is left must be the same for two healthy runs that differ only in their data.

It has two stages, each a `Run` that rules can be run on (`views`). The *unquoted* run has lost every token, label,
id and name, but it has its losses, and its digests still show which values are equal. So rules find in it all that they
find in the trace. The *bundled* run has lost those too, and is what gets written. Where a rule says something else of
it than of the unquoted run, the bundle carries what the rule said of that.

The format declares what becomes of each column and key. `events`, `tables` and `tokens` reduce those that it marks
so, and `contents` and `results` number what stands in for digests. Anything that they do not provide is left out.
"""
