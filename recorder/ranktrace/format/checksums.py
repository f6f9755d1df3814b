"""The checksums inside an Arrow file. They lie in custom metadata, which other readers pass over.

Each record batch has one of its body, and one of the schema and its own metadata, so that a damaged length is not taken
for a cut. The footer has one of itself. The schema holds a blank, which says that the file has checksums.
"""

import xxhash

_TAG, _DIGITS = b"xxh3:", 16
_BLANK = b"0" * _DIGITS
BLANKS = {b"checksums": _TAG + 2 * _BLANK}


def _digits(data: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_hexdigest(data).encode()


def count(data: bytes) -> int:
    """How many messages with checksums begin in it."""
    return data.count(_TAG)


def _signed(schema: bytes, metadata: bytes) -> bytes:
    before, tag, rest = metadata.partition(_TAG)
    return before + tag + _digits(schema + before + rest[_DIGITS:]) + rest[_DIGITS:]


def with_checksums(schema: bytes, metadata: bytes, body: bytes | memoryview) -> bytes:
    """The metadata, with its blanks filled in."""
    return _signed(schema, metadata.replace(2 * _BLANK, _BLANK + _digits(body), 1))


def is_intact(schema: bytes, metadata: bytes) -> bool:
    """A file from before there were checksums counts as intact."""
    return not (_TAG in schema or _TAG in metadata) or _signed(schema, metadata) == metadata


def is_body_of(metadata: bytes, body: bytes) -> bool:
    _, tag, rest = metadata.partition(_TAG)
    return not tag or rest[_DIGITS : 2 * _DIGITS] == _digits(body)
