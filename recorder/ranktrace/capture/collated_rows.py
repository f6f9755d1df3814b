"""Finds each sample's bytes in a collated batch, because a collator may sort, pad, join or drop samples."""

from ranktrace.encode.records import Place


def locate(samples: list[bytes], batch: bytes, rows: int, item: int) -> tuple[list[Place | None], bool] | None:
    """Each sample's place, counted in items of `item` bytes, and whether all the rest of the batch is padding.

    None if the samples do not account for every row.
    """
    width = len(batch) // rows
    needles = [sample[:width] for sample in samples]  # a long sample may have been truncated
    starts = _in_own_rows(needles, batch, width, item) if rows == len(samples) else None
    starts = starts or _end_to_end(needles, batch, width) or _anywhere(needles, batch, width, item)
    spans = sorted((start, start + len(needle)) for start, needle in zip(starts, needles) if start is not None)
    if len({start // width for start, _ in spans}) < rows:
        return None
    gaps = zip([0] + [end for _, end in spans], [start for start, _ in spans] + [len(batch)])
    rest = b"".join(batch[start:end] for start, end in gaps)
    exact = rest == rest[:item] * (len(rest) // item)
    if len(spans) < len(samples) and not exact:
        return None
    places = [
        None if start is None else Place(start // width, start % width // item, len(needle) // item)
        for start, needle in zip(starts, needles)
    ]
    return places, exact


def _find(needle: bytes, batch: bytes, start: int, end: int, item: int) -> int:
    # A search first studies the whole needle, which takes far longer than comparing it where it usually is.
    at = start if batch.startswith(needle, start, end) else batch.find(needle, start, end)
    while at >= 0 and at % item:
        at = batch.find(needle, at + 1, end)
    return at


def _in_own_rows(needles: list[bytes], batch: bytes, width: int, item: int) -> list[int | None] | None:
    starts: list[int | None] = []
    for row, needle in enumerate(needles):
        starts.append(at := _find(needle, batch, row * width, (row + 1) * width, item))
        if at < 0:
            return None
    return starts


def _end_to_end(needles: list[bytes], batch: bytes, width: int) -> list[int | None] | None:
    starts: list[int | None] = []
    at = 0
    for needle in needles:
        if not needle or not batch.startswith(needle, at) or at % width + len(needle) > width:
            return None
        starts.append(at)
        at += len(needle)
    return starts


def _anywhere(needles: list[bytes], batch: bytes, width: int, item: int) -> list[int | None]:
    starts: list[int | None] = [None] * len(needles)
    taken: dict[int, list[tuple[int, int]]] = {}
    hint = 0
    # Longest first: a short sample may also occur inside a longer one.
    for slot in sorted(range(len(needles)), key=lambda slot: -len(needles[slot])):
        needle = needles[slot]
        # A collator that sorts by length has put it in the row after the last.
        at = (
            hint
            if batch.startswith(needle, hint) and hint // width not in taken
            else _find(needle, batch, 0, len(batch), item)
        )
        while needle and at >= 0:
            end = at + len(needle)
            clash = next((stop for start, stop in taken.get(at // width, ()) if start < end and at < stop), None)
            if clash is None and at % width + len(needle) <= width:
                starts[slot], hint = at, (at // width + 1) * width
                taken.setdefault(at // width, []).append((at, end))
                break
            at = _find(needle, batch, clash or at + item, len(batch), item)
    return starts
