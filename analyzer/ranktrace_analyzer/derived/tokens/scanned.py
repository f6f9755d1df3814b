"""What the scan knows of one loader, and what follows from all its rows together."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from ranktrace.format.tables import DECODER
from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.consumers import Consumer
from ranktrace_analyzer.derived.tokens.conventions import Labelling
from ranktrace_analyzer.derived.tokens.counts import Counts
from ranktrace_analyzer.derived.tokens.signs import Sign, shows
from ranktrace_analyzer.derived.tokens.vocabulary import Vocabulary
from ranktrace_analyzer.parallel.pieces import Piece, Pieces
from ranktrace_analyzer.parallel.scratch import Block
from ranktrace_analyzer.parallel.workers import Workers

KEY = ("rank", "pass_id", "batch", "row", "slot", "side")

FULL_CHUNKS = 0.6  # of the rows have the full size; each piece of a stream may leave a short last chunk
CUT_STARTS = 0.25  # of the chunks of chats begin inside a turn; in whole samples only left truncation does that
WHOLLY_TRAINED_PADDING = 0.9  # of the padding has labels, if they were merely padded with the wrong value


@dataclass
class Summary:
    """Of some ranks and steps of one loader. A scan is its loader's summaries, merged in order."""

    vocabulary: Vocabulary  # the last that found turns, or else the first
    counts: Counts = field(default_factory=Counts)
    conversations: dict[int, bytes] = field(default_factory=dict)  # the roles that each value of `roles` stands for
    blocks: list[Block] = field(default_factory=list)  # of `Scan.kept`

    def merge(self, later: Summary) -> None:
        if later.counts.turns:
            self.vocabulary = later.vocabulary
        self.counts.merge(later.counts)
        self.conversations |= later.conversations
        self.blocks += later.blocks


class Scan:
    """`kept` has the `KEY` of each row, its `length`, `targets`, `digest`, `roles`, `reach`, and its signs.

    `reach` is the length of its longest segment that stops short of the end of a reply.
    """

    def __init__(
        self, loader: Loader, labelling: Labelling, consumer: Consumer, summary: Summary, workers: Workers
    ) -> None:
        self.loader, self.labelling, self.consumer = loader, labelling, consumer
        self.vocabulary, self.counts, self.conversations = summary.vocabulary, summary.counts, summary.conversations
        self.kept = Pieces.of(workers, map(Piece.whole, summary.blocks))
        self.sliced = False  # context-parallel peers each get a part of a row

    @property
    def rows(self) -> pl.DataFrame:
        """All of `kept`, held whole."""
        return self.kept.read()

    @property
    def parts(self) -> Iterator[pl.DataFrame]:
        return self.kept.frames()

    def has(self, *signs: Sign) -> bool:
        return any(self.counts.signs[sign] for sign in signs)

    def showing(self, *signs: Sign) -> Pieces:
        """The rows that show any of these signs."""
        return self.kept.where(shows(*signs)) if self.has(*signs) else self.kept.head(0)

    @cached_property
    def _lengths(self) -> Counter[int]:
        """How many rows have each, of those that a length limit would cut."""
        may_be_cut = pl.col("side") == DECODER if self.labelling.convention == "seq2seq" else pl.lit(True)
        counts = self.kept.collect(lambda rows: rows.filter(may_be_cut)["length"].value_counts(), "length", "side")
        found: Counter[int] = Counter()
        for length, count in counts.iter_rows():
            found[length] += count
        return found

    @cached_property
    def longest(self) -> int:
        return max(self._lengths, default=0)

    @property
    def longest_rows(self) -> int:
        return self._lengths[self.longest]

    @property
    def has_one_length(self) -> bool:
        return len(self._lengths) <= 1

    @cached_property
    def piles_up(self) -> bool:
        """Whether lengths vary, and yet the greatest is the commonest: the mark of a length limit."""
        if self.longest_rows < 2 or self.has_one_length:
            return False
        return self.longest_rows >= max(self._lengths.values())

    @property
    def at_limit(self) -> pl.Expr:
        """Whether a length limit may have cut a row, or a segment that stops short in it."""
        if self.sliced:
            return pl.lit(True)
        is_open = shows(shapes.OPEN_REPLY, shapes.OPEN_TEXT, shapes.ENDS_INSIDE_TURN)
        by_row = (pl.col("length") == self.longest) & (is_open | (self.longest_rows > 1))
        return by_row | ((pl.col("reach") == self.counts.longest_segment) & shows(shapes.PACKED))

    @property
    def lost_reply_header(self) -> pl.Expr:
        """Whether a row's prompt was cut to make room for its reply."""
        is_longest = (pl.col("length") == self.longest) | (pl.col("reach") == self.counts.longest_segment)
        return shows(shapes.HEADLESS_REPLY) & is_longest & (not self.chunked)

    @property
    def shows_cuts(self) -> bool:
        """Whether a row with no stop token says anything. Rows of one length that all lack one may be whole."""
        if self.counts.turns:
            return True
        return self.stops_known and (self.counts.closed > 0 or not self.has_one_length)

    @property
    def truncated(self) -> pl.Expr:
        """Whether a row is at the limit, and shows that it was cut there."""
        is_open = shows(shapes.OPEN_REPLY, shapes.OPEN_TEXT, shapes.ENDS_INSIDE_TURN, shapes.NO_REPLY)
        return self.at_limit & is_open & self.shows_cuts

    @cached_property
    def chunked(self) -> bool:
        """Whether the rows are pieces of one size, cut from samples that were joined end to end."""
        counts = self.counts
        if self.sliced:
            return True
        if self.labelling.convention == "seq2seq" or self.longest_rows < max(2, FULL_CHUNKS * self._lengths.total()):
            return False
        if counts.turns:
            return counts.signs[shapes.STARTS_INSIDE_TURN] > CUT_STARTS * counts.rows
        # Samples that are whole, or cut only at their ends, hold one stop token at most, and hold it last.
        inner_stops = counts.stops - counts.closed
        if self.vocabulary.bos == self.vocabulary.eos:
            inner_stops -= counts.opened
        return 2 * inner_stops >= counts.rows or self.is_packed

    @property
    def is_packed(self) -> bool:
        return 2 * self.counts.packs > self.counts.rows

    @property
    def fits_tokenizer(self) -> bool:
        """Whether the tokenizer seems to have made the ids, so that a token's absence means something."""
        return not self.counts.foreign_blocks and self.vocabulary.fits(self.consumer.embeddings)

    @property
    def stops_known(self) -> bool:
        """With no tokenizer, a model's stop ids are believed only if most samples end in one."""
        if not self.vocabulary.stops:
            return False
        return self.counts.turns > 0 or self.fits_tokenizer or 2 * self.counts.closed >= self.counts.labelled_rows

    @property
    def has_prompts(self) -> bool:
        """Whether most samples begin with text that is not trained."""
        return (
            self.labelling.causal
            and 2 * self.counts.prompted > self.counts.labelled_rows - self.counts.signs[shapes.NO_TARGET]
        )

    @property
    def slips_into_padding(self) -> bool:
        """Whether only some padding is trained, as when labels are padded on the other side."""
        counts = self.counts
        return counts.most_padding_labels > 1 and counts.padding_labels < WHOLLY_TRAINED_PADDING * counts.padding

    @property
    def trains_only_padding(self) -> bool:
        return self.counts.padding_labels > 0 and not self.counts.targets

    @property
    def prompts_only(self) -> bool:
        """Whether it evaluates prompts whose replies are yet to be generated."""
        return self.loader.phase != "train" and self.counts.signs[shapes.NO_REPLY] >= self.counts.conversations > 0

    @property
    def cut_length(self) -> int:
        """The length at which samples were cut, before or after any packing."""
        return self.counts.longest_segment if self.counts.packs and not self.chunked else self.longest

    @property
    def noun(self) -> str:
        """What to call a row."""
        return "pack" if self.chunked or self.is_packed else "sample"
