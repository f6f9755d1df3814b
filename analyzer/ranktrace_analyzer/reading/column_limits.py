"""The values that each column may hold, so that no rule loops or allocates by a number that a file merely claims."""

import numpy as np
import pyarrow as pa

from ranktrace.format.arrow import STORED
from ranktrace.format.tables import ANY


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    array = column.combine_chunks()
    dtype = np.float64 if pa.types.is_floating(array.type) else np.dtype(str(array.type))
    return np.frombuffer(array.buffers()[1], dtype, len(array))


def impossible_column(chunk: pa.Table, table: str) -> str | None:
    for name, column in zip(chunk.column_names, chunk.columns):
        bounds = STORED[table].columns[name].bounds
        if bounds is None or not len(column):
            continue
        if column.null_count:
            return name
        if bounds != ANY:
            numbers = _numbers(column)
            if not bounds[0] <= numbers.min() <= numbers.max() <= bounds[1]:
                return name
    return None
