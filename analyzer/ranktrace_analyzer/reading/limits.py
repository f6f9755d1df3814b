"""What the reader refuses. Each limit is far above what a real trace needs; docs/limits.md lists them."""

from ranktrace_analyzer.errors import RanktraceError

MIB = 2**20

MOST_FILES = 1_000_000
DEEPEST_FOLDER = 8
LARGEST_RECORD_BATCH = 512 * MIB
LARGEST_JSON = LARGEST_FOOTER = 64 * MIB

# Compressed data may grow by these factors, plus an allowance for small files.
ZIP_GROWTH, ZIP_ALLOWANCE = 50, 64 * MIB
TABLE_GROWTH, TABLE_ALLOWANCE = 60, 512 * MIB
TOKEN_GROWTH, TOKEN_ALLOWANCE = 1000, 2048 * MIB  # blanked tokens compress to nearly nothing, and are never all held


class Budget:
    """How many bytes a trace of some size may decompress to. Reading a file again costs nothing."""

    def __init__(self, stored_bytes: int) -> None:
        self._tables = TABLE_GROWTH * stored_bytes + TABLE_ALLOWANCE
        self._tokens = TOKEN_GROWTH * stored_bytes + TOKEN_ALLOWANCE
        self._paid_to: dict[tuple[str, int], int] = {}

    def spend(self, path: str, start: int, offset: int, table_bytes: int, token_bytes: int) -> None:
        """For the record batch that ends at `offset`, in a reading that began at `start`."""
        if offset > self._paid_to.get((path, start), 0):
            self._paid_to[path, start] = offset
            self._tables -= table_bytes
            self._tokens -= token_bytes
        if table_bytes + token_bytes > LARGEST_RECORD_BATCH or min(self._tables, self._tokens) < 0:
            raise RanktraceError(f"{path} decompresses to far more than a real trace of this size")
