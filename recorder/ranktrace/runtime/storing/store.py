"""Decides which rows go to the journal, when they become a piece, and which the folder has no room for."""

import json
import time

import pyarrow as pa

from ranktrace.format.arrow import Encoder, build_from_rows
from ranktrace.format.events import KINDS, Flush, Gap, Piece, TokenCap, event_values
from ranktrace.format.names import table_name
from ranktrace.format.ranges import Batches, batch_ranges, step_range
from ranktrace.runtime.storing.folder import Folder
from ranktrace.runtime.storing.journal import Journal
from ranktrace.runtime.storing.pending import Rows
from ranktrace.runtime.storing.tables import TableFile

PIECE_BYTES = 2**20  # uncompressed; the framing of a piece is about 7 kB
MOST_ENTRIES = 32  # in a journal, each of which a reader has to parse
RESERVE_BYTES = 2**16  # for schemas, footers and the last events
FULL = "max-size reached"


def _events(*rows: tuple[float, str, str]) -> tuple[str, pa.RecordBatch]:
    return "events", build_from_rows("events", list(rows))


def _without_tokens(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = zip(batch.schema.names, batch.columns)
    arrays = [pa.nulls(len(own), own.type) if name == "tokens" else own for name, own in columns]
    return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)


def _compressed_size(batches: Batches) -> int:
    size = 0
    for table, batch in batches:
        encoder = Encoder(table)
        encoder.add(batch)
        size += len(encoder.take())
    return size


class Store:
    """Only `write`, `tidy` and `touch` use the disk, and only the other methods use pyarrow."""

    def __init__(self, path: str, max_size: int, token_cap: int) -> None:
        self.folder = Folder(path, max_size)
        self.tokens_capped, self.is_full = token_cap == 0, False
        self._token_cap, self._has_told_cap = token_cap, False
        self._slack = max_size // 8  # by which tokens may pass their cap
        self._reserve = RESERVE_BYTES + max_size // 512  # a footer grows with the number of pieces
        self._piece_bytes = min(PIECE_BYTES, max_size // 8)
        self._journal, self._pending = Journal(self.folder), Rows()
        self._tables: dict[str, TableFile] = {}
        self._flushes = self._flushes_in_pieces = self._flushes_written = 0
        self._time, self._is_resting = 0.0, False  # as of the last flush that had rows

    @property
    def backlog(self) -> int:
        """Bytes of pieces that wait for the disk."""
        return sum(file.backlog for file in self._tables.values())

    @property
    def is_behind(self) -> bool:
        return self._flushes_written < self._flushes

    def add(self, batches: Batches, comes_to_rest: bool = False) -> None:
        """One flush. With no rows, it prepares another try at what the disk has refused."""
        if self.is_full:
            batches = []
        if batches:
            self._time = time.time()
            self._is_resting = comes_to_rest or (self._is_resting and all(name == "events" for name, _ in batches))
        rows = Rows(self._within_token_cap(batches))
        self._flushes += 1
        # The journal's copy stays on the disk until the piece is whole.
        is_tight = bool(batches) and self._pending.size + 2 * rows.size > self._room
        if is_tight and _compressed_size(self._pending.joined() + rows.joined()) > self._room:
            self.is_full, self._is_resting, steps = True, False, step_range(batches)
            rows = Rows([_events(event_values(Gap("writer", FULL, steps and steps[0])))])
        self._pending.extend(rows)
        # The first piece makes `events.arrow`, by which a reader finds the process.
        if is_tight or not self._tables or rows.size >= self._piece_bytes:
            self._make_piece()
        elif self._is_time_to_compact:
            self._compact()
        else:
            self._add_entry(range(self._flushes - 1, self._flushes), rows)

    def finish(self) -> None:
        # The last piece must hold the last event, or a file that lost it would still seem to have its end.
        if self._flushes > self._flushes_in_pieces or not self._tables:
            self._make_piece()
        for file in self._tables.values():
            file.finish()

    def give_up(self, cause: str) -> None:
        """Forget all that is not written, and prepare a last small entry that says so."""
        self._tables, self._journal = {}, Journal(self.folder)
        self._flushes, self._is_resting = self._flushes_written + 1, False
        gap = Rows([_events(event_values(Gap("writer", cause)))])
        self._add_entry(range(self._flushes_written, self._flushes), gap)

    def write(self) -> None:
        """After an OSError, nothing is lost: call `add` and then this again."""
        try:
            # The events come last, because they vouch for the rest.
            for table in sorted(self._tables, key=lambda name: name == "events"):
                self._tables[table].write()
            self._flushes_written = max(self._flushes_written, self._flushes_in_pieces if self._tables else 0)
            self._journal.write()
        except OSError:
            self.folder.delete_retired(at_once=True)  # the disk may be full
            raise
        self._flushes_written = self._flushes

    def tidy(self, is_last: bool = False) -> None:
        for file in self._tables.values():
            file.merge_parts()
        self.folder.delete_retired(at_once=is_last)

    def touch(self) -> None:
        self.folder.touch(table_name("events"))

    @property
    def _room(self) -> int:
        return self.folder.room - self.backlog - self._reserve

    @property
    def _is_time_to_compact(self) -> bool:
        # Until they are joined, pending rows may be mostly framing, so it takes more than a piece's worth.
        is_large = self._pending.size >= 1.5 * self._piece_bytes
        return is_large or self._journal.is_behind or self._journal.entries >= MOST_ENTRIES

    def _within_token_cap(self, batches: Batches) -> Batches:
        if not (own := [batch for table, batch in batches if table == "sequences"]):
            return batches
        stored = self._tables["sequences"].size if "sequences" in self._tables else 0
        added = sum(batch.get_total_buffer_size() for batch in own)
        # One flush may hold more than a small folder has room for.
        if not self.tokens_capped and stored + added <= self._token_cap + self._slack:
            return batches
        kept = [(table, _without_tokens(batch) if table == "sequences" else batch) for table, batch in batches]
        if not self._has_told_cap:
            self.tokens_capped = self._has_told_cap = True
            steps = step_range([(table, batch) for table, batch in batches if table == "batches"])
            kept.append(_events(event_values(TokenCap(self._token_cap, steps and steps[0]))))
        return kept

    def _add_entry(self, flushes: range, rows: Rows) -> None:
        self._journal.add(flushes, rows, self._time, self._is_resting)

    def _compact(self) -> None:
        self._pending = Rows(self._pending.joined())
        if self._pending.size >= self._piece_bytes:
            self._make_piece()
        else:
            self._journal.begin_again()
            self._add_entry(range(self._flushes_in_pieces, self._flushes), self._pending)

    def _make_piece(self) -> None:
        batches = self._pending.joined()
        for table, batch in batches:
            if table != "events":
                self._table(table).add(batch)
        piece = Piece(
            self._table("events").size, self._flushes, step_range(batches), batch_ranges(batches), self._is_resting
        )
        sizes = {table: file.size for table, file in self._tables.items() if table != "events"}
        ending = _events((self._time, *event_values(piece)[1:]), (self._time, KINDS[Flush], json.dumps(sizes)))
        for _, batch in Rows([*(each for each in batches if each[0] == "events"), ending]).joined():
            self._table("events").add(batch)
        self.tokens_capped |= sizes.get("sequences", 0) >= self._token_cap
        self._pending, self._flushes_in_pieces = Rows(), self._flushes
        self._journal.begin_again()

    def _table(self, table: str) -> TableFile:
        if table not in self._tables:
            self._tables[table] = TableFile(self.folder, table)
        return self._tables[table]
