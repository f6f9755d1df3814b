"""A table that may be too long to hold. One that is short is worked on in one go, by the caller."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ranktrace.format.digest import mix
from ranktrace_analyzer.parallel import sizes
from ranktrace_analyzer.parallel.scratch import Block, Rows
from ranktrace_analyzer.parallel.workers import Workers

Change = Callable[[pl.DataFrame], pl.DataFrame]

_FEW = 1024  # one row in so many is not worth a file
_MOST_CHUNKS = 32  # a few long ones cost less to work on than to copy into one
_MOST_DIVISIONS = 3  # rows that share one key can never be divided


class Piece(NamedTuple):
    block: Block
    start: int
    rows: int
    unknown: tuple[str, ...] = ()  # columns that read as -1

    @staticmethod
    def whole(block: Block) -> Piece:
        return Piece(block, 0, block.rows)


def _rows_of(pieces: list[Piece]) -> Rows:
    if all(one.start + one.rows == other.start for one, other in itertools.pairwise(pieces)):
        return range(pieces[0].start, pieces[-1].start + pieces[-1].rows)
    return pl.Series(np.concatenate([np.arange(start, start + rows, dtype=np.uint32) for _, start, rows, _ in pieces]))


def read_pieces(pieces: Sequence[Piece], columns: Sequence[str]) -> pl.DataFrame:
    frames = []
    for (block, unknown), own in itertools.groupby(pieces, lambda piece: (piece.block, piece.unknown)):
        frame = block.read(columns or block.schema.names(), _rows_of(list(own)))
        hidden = [pl.repeat(-1, len(frame), dtype=pl.Int64).alias(name) for name in unknown if name in frame.columns]
        frames.append(frame.with_columns(hidden) if hidden else frame)
    return frames[0] if len(frames) == 1 else pl.concat(frames, rechunk=len(frames) > _MOST_CHUNKS)


def in_groups(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """As many rows to a group as one task may hold."""
    groups: list[list[Piece]] = [[]]
    held = 0
    for piece in pieces:
        for start in range(0, piece.rows or 1, sizes.PIECE_ROWS):
            rows = min(sizes.PIECE_ROWS, piece.rows - start)
            if held + rows > sizes.PIECE_ROWS:
                groups.append([])
                held = 0
            groups[-1].append(Piece(piece.block, piece.start + start, rows, piece.unknown))
            held += rows
    return groups


def _partition_of(keys: np.ndarray, depth: int, count: int) -> np.ndarray:
    """By the top bits of a product, with another odd factor at each depth. `keys` is overwritten."""
    keys *= mix(np.array([depth], np.uint64)) | np.uint64(1)
    keys >>= np.uint64(32)
    keys *= np.uint64(count)
    keys >>= np.uint64(32)
    return keys.astype(np.min_scalar_type(count))


class Pieces:
    """It has a piece, if only an empty one. Methods read the `columns` that they are given, or else all."""

    def __init__(self, workers: Workers, groups: list[list[Piece]]) -> None:
        self.workers, self.groups = workers, groups

    @staticmethod
    def of(workers: Workers, pieces: Iterable[Piece]) -> Pieces:
        return Pieces(workers, in_groups(pieces))

    @staticmethod
    def holding(workers: Workers, frame: pl.DataFrame) -> Pieces:
        return Pieces(workers, [[Piece.whole(Block(frame))]])

    @property
    def pieces(self) -> list[Piece]:
        return list(itertools.chain.from_iterable(self.groups))

    @property
    def columns(self) -> list[str]:
        return self.groups[0][0].block.schema.names()

    def __len__(self) -> int:
        return sum(piece.rows for group in self.groups for piece in group)

    def __add__(self, other: Pieces) -> Pieces:
        return Pieces.of(self.workers, self.pieces + other.pieces)

    def read(self, *columns: str) -> pl.DataFrame:
        """All rows at once."""
        return read_pieces(self.pieces, columns)

    def frames(self, *columns: str) -> Iterator[pl.DataFrame]:
        return (read_pieces(group, columns) for group in self.groups)

    def head(self, rows: int) -> Pieces:
        chosen = []
        for piece in self.pieces:
            chosen.append(piece._replace(rows=min(piece.rows, rows)))
            if (rows := rows - piece.rows) <= 0:
                break
        return Pieces.of(self.workers, chosen)

    def map[Result](self, function: Callable[[pl.DataFrame], Result], *columns: str) -> list[Result]:
        """A result for each group of rows, in order."""
        if len(self.groups) == 1:
            return [function(self.read(*columns))]
        return self.workers.map(lambda group: function(read_pieces(group, columns)), self.groups)

    def collect(self, change: Change, *columns: str) -> pl.DataFrame:
        """For a change that leaves few rows."""
        frames = self.map(change, *columns)
        return frames[0] if len(frames) == 1 else pl.concat(frames, rechunk=False)

    def where(self, *conditions: pl.Expr, **equal: Any) -> Pieces:
        """Only the columns that the conditions name are read of a group in which all rows meet them, or none."""
        condition = pl.all_horizontal(*conditions, *(pl.col(name) == value for name, value in equal.items()))
        if len(self.groups) == 1:
            return Pieces.holding(self.workers, self.read().filter(condition))
        tested, scratch = list(dict.fromkeys(condition.meta.root_names())) or self.columns[:1], self.workers.scratch

        def choose(group: list[Piece]) -> Block | bool:
            is_met = read_pieces(group, tested).with_columns(met=condition.fill_null(False))["met"]
            if is_met.all() or not is_met.any():
                return is_met.any()
            rows = read_pieces(group, ()).filter(is_met)
            return Block(rows) if len(rows) <= sizes.PIECE_ROWS // _FEW else scratch.write(rows)

        chosen: list[Piece] = []
        for group, found in zip(self.groups, self.workers.map(choose, self.groups)):
            if isinstance(found, Block):
                found.own_file()
                chosen.append(Piece.whole(found))
            elif found:
                chosen += group
        return Pieces.of(self.workers, chosen) if chosen else self.head(0)

    def filter(self, *conditions: pl.Expr, columns: Sequence[str] = (), **equal: Any) -> pl.DataFrame:
        """`where`, for conditions that few rows meet."""
        return self.where(*conditions, **equal).read(*columns)

    def matching(self, other: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
        """The rows that equal some row of `other` in these columns."""
        keys = other.select(on).unique()
        return self.collect(lambda frame: frame.join(keys, on, "semi", maintain_order="left"))

    def total(self, value: pl.Expr) -> int:
        """The sum of an expression over all rows."""
        columns = dict.fromkeys(value.meta.root_names())
        return sum(self.map(lambda frame: frame.select(value.cast(pl.Int64).sum()).item(), *columns))

    def least(self, value: pl.Expr) -> Any:
        columns = dict.fromkeys(value.meta.root_names())
        return self.collect(lambda frame: frame.select(value.min()), *columns).to_series().min()

    def changed(self, change: Change, *columns: str) -> Pieces:
        """For a change that may leave many rows."""
        if len(self.groups) == 1:
            return Pieces.holding(self.workers, change(self.read(*columns)))
        scratch = self.workers.scratch
        blocks = self.map(lambda frame: scratch.write(change(frame)), *columns)
        for block in blocks:
            block.own_file()
        return Pieces.of(self.workers, map(Piece.whole, blocks))

    def partitioned(self, key: pl.Expr, *columns: str, change: Change = lambda frame: frame) -> Pieces:
        """The `change`d rows, so grouped that those with one integer `key` are in one group, and keep their order."""
        if len(self.groups) == 1:
            return self.changed(change, *columns)
        return self._divided(key, columns, change, 1)

    def _divided(self, key: pl.Expr, columns: Sequence[str], change: Change, depth: int) -> Pieces:
        count, scratch = min(len(self.groups), sizes.MOST_PARTITIONS), self.workers.scratch

        def deal(frame: pl.DataFrame) -> tuple[Block, np.ndarray]:
            frame = change(frame)
            keys = frame.select(key).to_series().to_numpy().astype(np.uint64)
            partition = _partition_of(keys, depth, count)
            return scratch.write(frame[partition.argsort(stable=True)]), np.bincount(partition, minlength=count)

        blocks, counts = zip(*self.map(deal, *columns))
        groups: list[list[Piece]] = [[] for _ in range(count)]
        for block, own in zip(blocks, counts):
            block.own_file()
            for group, end, rows in zip(groups, np.cumsum(own).tolist(), own.tolist()):
                if rows:
                    group.append(Piece(block, end - rows, rows))
        done = []
        for group in filter(None, groups):
            if sum(piece.rows for piece in group) <= 2 * sizes.PIECE_ROWS or depth == _MOST_DIVISIONS:
                done.append(group)
            else:
                done += Pieces.of(self.workers, group)._divided(key, (), lambda frame: frame, depth + 1).groups
        return Pieces(self.workers, done or [[Piece.whole(blocks[0])]])
