"""Words for the samples and places that a finding on a loss is about."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass
from ranktrace_analyzer.derived.loaders.steps import BATCH, of_loader
from ranktrace_analyzer.derived.losses.samples import order_is_assumed, samples_in
from ranktrace_analyzer.derived.samples.deliveries import place_of
from ranktrace_analyzer.findings.wording import name_numbers
from ranktrace_analyzer.reading.run import Run

_ROW = (*BATCH, "row")


def name_deliveries(deliveries: pl.DataFrame) -> str:
    """`samples 4 and 9`; in a stream, `row 2`."""
    is_indexed = (deliveries["sample"] >= 0).all()
    return name_numbers("sample", deliveries["sample"]) if is_indexed else name_numbers("row", deliveries["row"])


def samples_at(run: Run, loader: Loader, places: Iterable[tuple[int, int, int, int]]) -> pl.DataFrame:
    """The deliveries in some rows, each given by its rank, pass, batch and number."""
    rows = pl.DataFrame(list(places), dict.fromkeys(_ROW, pl.Int32), orient="row")
    return samples_in(run, loader, of_loader(rows, loader)).join(rows, _ROW, "semi", maintain_order="left")


def place_of_batch(run: Run, batch: dict[str, Any]) -> str:
    return place_of(run, epoch_of_pass(run)[batch["rank"], batch["pass_id"]], batch["rank"], batch["batch"])


def doubts_about(run: Run, deliveries: pl.DataFrame) -> list[str]:
    if order_is_assumed(run, deliveries):
        return ["the samples are named on the assumption that the collator keeps their order"]
    return []
