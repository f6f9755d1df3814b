"""A process's file of events. What was read of it once need not be read again while the job runs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE
from ranktrace.format.events import Piece
from ranktrace_analyzer.reading.events import parse_event
from ranktrace_analyzer.reading.stored.index import Index
from ranktrace_analyzer.reading.stored.tables import TableFiles

COLUMNS = BARE["events"].names
# These come all through a run, each about one step, and are most of its events. They are read when they are asked for.
SAMPLED = ("loss", "scoring", "gradients", "attention", "contrast")

Events = dict[str, list[tuple[int, float, str]]]  # by kind: each one's piece, time and JSON


def by_kind(chunks: Iterable[pa.Table], piece: int = 0) -> Events:
    events: Events = defaultdict(list)
    for chunk in chunks:
        for time, kind, text in pl.DataFrame(chunk).rows():
            events[kind].append((piece, time, text))
            piece += kind == "flush"
    return dict(events)


@dataclass(frozen=True)
class EventLog:
    size: int = 0
    held: Events = field(default_factory=dict)
    held_from: int = 0  # of earlier pieces, sampled events and `piece` events are not held
    firsts: dict[str, int] = field(default_factory=dict)  # by kind: the first piece that has one
    index: Index = field(default_factory=Index)  # empty if the pieces are not described, as in a bundle

    def continued(self, files: TableFiles, size: int) -> EventLog:
        """The first `size` bytes. The last piece is read again, because its start is known and its end is not."""
        if size == self.size:
            return self
        kept = self.held_from if size > self.size else 0
        start = int(self.index.starts[kept]) if kept else 0
        new = by_kind(files.chunks(COLUMNS, start, size, is_whole=False), kept)
        firsts = {kind: piece for kind, piece in self.firsts.items() if piece < kept}
        firsts |= {kind: own[0][0] for kind, own in new.items() if kind not in firsts}
        pieces = kept + len(new.get("flush", ()))
        described = [parse_event(Piece, text, files.path) for piece, _, text in new.get("piece", ()) if piece < pieces]
        if kept + len(described) != pieces:
            return EventLog().continued(files, size) if kept else EventLog(size, new, 0, firsts)
        held, held_from = {}, max(pieces - 1, 0)
        for kind in firsts:
            own = [event for event in self.held.get(kind, ()) if event[0] < kept] + new.get(kind, [])
            held[kind] = [event for event in own if event[0] >= held_from] if kind in (*SAMPLED, "piece") else own
        return EventLog(size, held, held_from, firsts, self.index.head(kept).followed_by(described))
