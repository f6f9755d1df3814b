"""Where samples came from: the user's file, and the line or row in it.

An index leads there where a library read the file into a dataset, and the rows were kept one for one (`files`).
Otherwise a sample's text does, if it holds a text that only one row has (`matching`). `rows` asks both, and `lost`
works out which rows a map left out. A bundle has none of the evidence, so there all of this finds nothing.
"""
