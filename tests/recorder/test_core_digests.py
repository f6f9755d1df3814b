"""A row has one digest, whichever way it is computed. The torch path is the one that runs on a GPU."""

import numpy as np
import pytest
import torch

from ranktrace.format import digest
from ranktrace.format.digest import LANES, digest_rows, mix
from ranktrace.tensors import digests
from ranktrace.tensors.snapshot import take

WIDTHS = [1, 2, 77, LANES - 1, LANES, LANES + 1, 2 * LANES, 3 * LANES + 5]
DTYPES = ["float32", "float64", "float16", "bfloat16", "int64", "int32", "uint8", "bool"]


def random_tensor(seed):
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(1, 5)), int(rng.choice(WIDTHS)), *[2] * int(rng.integers(2)))
    return torch.from_numpy(rng.normal(size=shape) * 100).to(getattr(torch, DTYPES[seed % len(DTYPES)]))


def as_numpy(tensor):
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()


def as_on_a_device(tensor):
    return mix(digests.weigh_on_device(tensor).numpy()).tolist()


def test_digests_are_those_that_earlier_traces_hold():
    floats, integers = np.arange(2 * LANES + 5.0)[None], np.arange(7)[None]
    assert [digest_rows(floats)[0], digest_rows(integers)[0]] == [3450354952934353986, 9603441379004374912]


def test_torch_numpy_lists_and_strided_copies_agree():
    for seed in range(120):
        tensor = random_tensor(seed)
        expected = digest_rows(as_numpy(tensor)).tolist()
        strided = tensor.transpose(0, 1).contiguous().transpose(0, 1)
        for same in (tensor, strided, as_numpy(tensor), tensor.flatten(1).tolist()):
            assert take(same).digests().tolist() == expected, seed
        assert as_on_a_device(tensor) == as_on_a_device(strided) == expected, seed
        assert take(tensor[-1:]).digests().tolist() == expected[-1:], seed


@pytest.mark.parametrize("most", [50, LANES + 7, 3 * LANES])
def test_a_value_that_is_digested_in_blocks_has_the_same_digests(monkeypatch, most):
    tensors = [random_tensor(seed) for seed in range(60)]
    expected = [digest_rows(as_numpy(tensor)).tolist() for tensor in tensors]
    monkeypatch.setattr(digests, "DEVICE_WORDS", most)
    monkeypatch.setattr(digests, "DEVICE_SUMS", most)
    monkeypatch.setattr(digest, "BLOCK_WORDS", most)
    for tensor, own in zip(tensors, expected):
        strided = tensor.transpose(1, -1).contiguous().transpose(1, -1)
        for same in (tensor, strided, as_numpy(tensor), as_numpy(strided)):
            assert take(same, room=0).digests().tolist() == own
        assert as_on_a_device(tensor) == as_on_a_device(strided) == own


def test_padding_with_minus_100_changes_nothing_and_any_other_edit_does():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        row = torch.from_numpy(rng.normal(size=(1, rng.choice(WIDTHS[1:]))))
        (digest,) = take(row).digests()
        padded = torch.nn.functional.pad(row, (0, int(rng.choice(WIDTHS))), value=-100)
        assert take(padded).digests()[0] == digest, seed
        edited, swapped = row.clone(), row.clone()
        places = rng.choice(row.shape[1], 2, replace=False).tolist()
        edited[0, places[0]] += 0.001
        swapped[0, places] = row[0, places[::-1]]
        assert digest not in (take(edited).digests()[0], take(swapped).digests()[0]), seed


def test_a_snapshot_is_not_changed_by_later_edits():
    tensor = torch.arange(12).reshape(3, 4)
    taken, expected = take(tensor), digest_rows(tensor.numpy()).tolist()
    tensor.zero_()
    assert taken.digests().tolist() == expected
