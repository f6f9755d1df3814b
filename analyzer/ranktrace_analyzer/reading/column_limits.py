"""The values that each column may hold, so that no rule loops or allocates by a number that a file merely claims."""

import numpy as np
import pyarrow as pa

from ranktrace_analyzer.reading import limits

_ANY = (-np.inf, np.inf)
_PLACE = {"pass_id": (0, np.inf), "batch": (0, np.inf)}
_IN_ROW = (0, limits.LONGEST_ROW)

# These columns are never null. Others may be.
_BOUNDS: dict[str, dict[str, tuple[float, float] | None]] = {
    "events": {"time": (-1e12, 1e12), "kind": None, "data": None},
    "batches": _PLACE | {"step": _ANY, "structure": _ANY, "rows": (0, np.inf), "samples": (0, np.inf), "shapes": None},
    "samples": _PLACE | dict.fromkeys(("slot", "row", "position", "part", "sample", "content", "tag"), _ANY),
    "sequences": _PLACE | {"row": _ANY, "slot": _ANY, "side": (0, 3), "length": _IN_ROW, "label_kind": (0, 3)},
    "calls": dict.fromkeys(("pass_id", "batch", "step", "model", "grad", "training", "joined", "matched")),
    "collectives": dict.fromkeys(("collective", "time", "state", "group")),
    "values": dict.fromkeys(("kind", "pass_id", "batch", "owner", "name", "digests")),
    "records": dict.fromkeys(("name", "index")),
    "views": dict.fromkeys(("view", "part", "sample")),
}


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    array = column.combine_chunks()
    dtype = np.float64 if pa.types.is_floating(array.type) else np.dtype(str(array.type))
    return np.frombuffer(array.buffers()[1], dtype, len(array))


def impossible_column(chunk: pa.Table, table: str) -> str | None:
    bounds = _BOUNDS[table]
    for name, column in zip(chunk.column_names, chunk.columns):
        if name in bounds and len(column):
            if column.null_count:
                return name
            if (own := bounds[name]) not in (None, _ANY):
                numbers = _numbers(column)
                if own and not own[0] <= numbers.min() <= numbers.max() <= own[1]:
                    return name
    return None
