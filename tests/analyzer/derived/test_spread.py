"""The test for repeated content must tell bad sharding from a dataset's own duplicates, at any size."""

import numpy as np
import polars as pl
import pytest

from ranktrace_analyzer.derived.samples.spread import find_spread, hides_sharing


def dataset(rng, size, duplicate_share):
    contents = np.arange(1, size + 1, dtype=np.uint64)
    copies = rng.random(size) < duplicate_share
    # As in real text, a few contents are very common and most repeats are pairs.
    contents[copies] = np.where(
        rng.random(copies.sum()) < 0.3, rng.zipf(2, copies.sum()), rng.integers(1, size, copies.sum())
    )
    return contents


def dealt(shares):
    readers = np.repeat(np.arange(len(shares)), list(map(len, shares)))
    return find_spread(pl.DataFrame({"reader": readers, "content": np.concatenate(shares)}), "content", len(shares))


@pytest.mark.parametrize("seed", range(40))
def test_only_a_seed_a_rank_is_found(seed):
    rng = np.random.default_rng(seed)
    readers, size = rng.choice([2, 3, 8, 64]), rng.choice([2000, 20_000])
    contents = dataset(rng, size, rng.choice([0, 0.01, 0.05]))
    shuffled = rng.permutation(contents)
    assert dealt([shuffled[reader::readers] for reader in range(readers)]) is None
    assert dealt([rng.choice(contents, size // readers) for _ in range(readers)]) is None
    assert dealt([rng.permutation(contents)[reader::readers] for reader in range(readers)]) is not None


@pytest.mark.parametrize("copies", [2, 3, 50])
def test_dataset_that_is_one_list_many_times_is_quiet(copies):
    shuffled = np.random.default_rng(0).permutation(np.tile(np.arange(1, 200, dtype=np.uint64), copies))
    assert dealt([shuffled[reader::4] for reader in range(4)]) is None


def test_endless_stream_that_is_not_split_is_found():
    looped = np.tile(np.arange(1, 20, dtype=np.uint64), 30)
    assert dealt([looped, looped[:-7]]).mirrored


@pytest.mark.parametrize("is_split", [True, False])
def test_epochs_with_no_end_between_them_hide_sharing_unless_the_first_was_dealt_out(is_split):
    rng = np.random.default_rng(0)
    if is_split:
        shares = np.hstack([rng.permutation(64).reshape(2, 32) for _ in range(4)])
    else:
        shares = np.hstack([[rng.permutation(64) for _ in range(2)] for _ in range(2)])
    frame = pl.DataFrame({"reader": np.repeat([0, 1], 128), "content": shares.ravel() + 1})
    assert hides_sharing(frame, "content") != is_split
