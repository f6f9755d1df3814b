"""What the scan knows of one loader, and what follows from all its rows together."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from ranktrace.format.tables import DECODER
from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.tokens.consumers import Consumer
from ranktrace_analyzer.derived.tokens.conventions import Labelling
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.derived.tokens.vocabulary import Vocabulary

KEY = ("rank", "pass_id", "batch", "row", "slot", "side")


def shows(*signs: Sign) -> pl.Expr:
    """Whether a row of `Scan.rows` shows any of these signs."""
    return (pl.col("signs") & sum(1 << sign for sign in signs)) != 0


@dataclass(eq=False)
class Scan:
    """What one loader delivered."""

    loader: Loader
    labelling: Labelling
    consumer: Consumer
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    sums: Counter[str] = field(default_factory=Counter)
    largest: Counter[str] = field(default_factory=Counter)
    sliced: bool = False  # context-parallel peers each get a part of a row
    seen: int = 0  # every sign that some row shows, as bits
    parts: list[pl.DataFrame] = field(default_factory=list)

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The `KEY` of each row, its `length`, `targets`, `digest`, `signs`, `roles`, and `reach`.

        `reach` is the length of its longest segment that stops short of the end of a reply.
        """
        return pl.concat(self.parts, rechunk=False)

    def showing(self, *signs: Sign) -> pl.DataFrame:
        """The rows that show any of these signs, without the widest columns unless their slots are unknown."""
        rows = self.rows.drop("roles", *["digest"] * (not self.sums["unplaced"]))
        return rows.filter(shows(*signs)) if any(self.seen >> sign & 1 for sign in signs) else rows.clear()

    @cached_property
    def _lengths(self) -> pl.DataFrame:
        """The rows whose length a cap would limit."""
        lengths = self.rows.select("length", "side")
        return lengths.filter(side=DECODER) if self.labelling.convention == "seq2seq" else lengths

    @cached_property
    def cap(self) -> int:
        return int(self._lengths["length"].max() or 0)  # type: ignore[arg-type]

    @cached_property
    def rows_at_cap(self) -> int:
        return int((self._lengths["length"] == self.cap).sum())

    @property
    def capped(self) -> pl.Expr:
        """Whether a row, or a segment that stops short in it, was probably cut at a length limit."""
        is_open = shows(Sign.OPEN_REPLY, Sign.OPEN_TEXT, Sign.ENDS_INSIDE_TURN)
        by_row = (pl.col("length") == self.cap) & (is_open | (self.rows_at_cap > 1))
        return pl.lit(self.sliced) | by_row | (pl.col("reach") == self.largest["segment"]) & shows(Sign.PACKED)

    @property
    def truncated(self) -> pl.Expr:
        """Whether a row is capped and shows it."""
        return self.capped & shows(Sign.OPEN_REPLY, Sign.OPEN_TEXT, Sign.ENDS_INSIDE_TURN, Sign.NO_REPLY)

    @cached_property
    def chunked(self) -> bool:
        """Whether the rows are pieces of one size, cut from samples that were joined end to end."""
        if self.sliced or self.rows_at_cap < max(2, 0.6 * len(self._lengths)):
            return self.sliced
        if self.labelling.convention == "seq2seq":
            return False
        if self.sums["turns"]:
            return 4 * len(self.showing(Sign.STARTS_INSIDE_TURN)) > len(self.rows)
        # Samples that are whole, or cut only at their ends, hold one stop token at most, and hold it last.
        joined = (
            self.sums["stops"]
            - self.sums["closed"]
            - self.sums["opened"] * (self.vocabulary.bos == self.vocabulary.eos)
        )
        return 2 * joined >= len(self.rows) or 2 * self.sums["packs"] > len(self.rows)

    @property
    def fits_tokenizer(self) -> bool:
        """Whether the tokenizer seems to have made the ids, so that a token's absence means something."""
        return not self.sums["foreign"] and self.vocabulary.fits(self.consumer.embeddings)

    @property
    def stops_known(self) -> bool:
        """With no tokenizer, a model's stop ids are believed only if most samples end in one."""
        if not self.vocabulary.stops:
            return False
        return self.sums["turns"] > 0 or self.fits_tokenizer or 2 * self.sums["closed"] >= self.sums["labelled rows"]

    @property
    def slips_into_padding(self) -> bool:
        """Whether only some padding is trained. Labels that were merely padded wrongly would train it all."""
        return self.largest["padding labels"] > 1 and 10 * self.sums["padding labels"] < 9 * self.sums["padding"]

    @property
    def prompts_only(self) -> bool:
        """Whether it evaluates prompts whose replies are yet to be generated."""
        return self.loader.phase != "train" and self.sums[Sign.NO_REPLY.name] >= self.sums["conversations"] > 0

    @property
    def cut_length(self) -> int:
        """The length at which samples were cut, before or after any packing."""
        return self.largest["segment"] if self.sums["packs"] and not self.chunked else self.cap

    @property
    def noun(self) -> str:
        """What to call a row."""
        return "pack" if self.chunked or 2 * self.sums["packs"] > len(self.rows) else "sample"
