"""Long rows are digested in several places, and every value of them counts."""

import pytest

from ranktrace.format.events import Raised


@pytest.mark.parametrize("kind", ["float32", "channels last", "uint8", "numpy"])
def test_an_image_has_one_digest_however_it_is_loaded_and_one_value_changes_it(lab, kind):
    assert not lab.fork("pictures:read_in_every_way", kind).finish().warnings
    contents = sum(lab.batches(column="content"), [])
    assert contents == contents[:32] * 5 and 0 not in contents
    assert len(set(contents)) == 31 and contents[30] == contents[3]


def test_images_keep_their_digests_once_the_model_trains(lab):
    assert not lab.fork("pictures:trained_through_a_collator").finish().warnings
    contents = sum(lab.batches(column="content"), [])
    assert len(set(contents)) == 31 and contents[30] == contents[3]


def test_digests_are_of_what_the_job_got_and_not_of_what_a_worker_made(lab):
    lab.fork("pictures:reads_a_buffer_that_a_worker_has_filled_again").finish()
    first, second, third = lab.batches(column="content")
    assert first == second == third and len(set(first)) == 8


def test_images_that_cannot_be_stacked_raise_the_collators_own_error(lab):
    assert not lab.fork("pictures:of_two_sizes").finish().warnings
    assert [each.how for each in lab.trace().run.all(Raised)] == ["fetch"]


def test_a_mask_of_floats_is_read_beside_long_rows_of_tokens(lab):
    lab.fork("pictures:long_masks").finish()
    assert [(each.rule, each.samples) for each in lab.trace().check().faults] == [("masked-labels", [5])]
