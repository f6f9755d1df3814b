"""The one model of a row of tokens: padding, segments, turns and trained spans.

The `sequences` table is read a block at a time, with its rows laid end to end (`rows`). `landmarks` finds the special
tokens and role headers in a block, and `turns` the turns between them. A detector looks at a block and marks the
ranges that show some sign (`signs`). `scan` runs every detector in one pass, and merges the blocks' summaries into one
`Scan` for each loader (`scanned`). Rules judge that.
"""
