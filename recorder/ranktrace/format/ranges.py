"""Which steps and batches some rows are about, as a `piece` event gives them."""

import numpy as np
import pyarrow as pa

from ranktrace.format.arrow import numbers_in

Batches = list[tuple[str, pa.RecordBatch]]  # each with its table


def _column(batch: pa.RecordBatch, name: str) -> np.ndarray | None:
    if name not in batch.schema.names or batch.column(name).null_count or not batch.num_rows:
        return None
    return numbers_in(batch.column(name))


def step_range(batches: Batches) -> tuple[int, int] | None:
    """The least and the greatest step that these rows name."""
    columns = [steps for _, batch in batches if (steps := _column(batch, "step")) is not None]
    return (min(int(own.min()) for own in columns), max(int(own.max()) for own in columns)) if columns else None


def batch_ranges(batches: Batches) -> list[tuple[int, int, int]]:
    """Each pass that these rows name, with the least and the greatest of its batches."""
    places = [np.zeros(0, np.int64)]
    for _, batch in batches:
        passes, numbers = _column(batch, "pass_id"), _column(batch, "batch")
        if passes is not None and numbers is not None:
            places.append((passes.astype(np.int64) << 32 | numbers)[(passes >= 0) & (numbers >= 0)])
    passes, numbers = np.divmod(np.sort(np.concatenate(places)), 2**32)
    firsts, lasts = np.diff(passes, prepend=-1) > 0, np.diff(passes, append=2**32) > 0
    return list(zip(passes[firsts].tolist(), numbers[firsts].tolist(), numbers[lasts].tolist()))
