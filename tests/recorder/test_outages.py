"""Recording goes on after the disk has recovered, and keeps within its size."""

import sys

import pytest

from ranktrace.format.events import Gap, TokenCap
from ranktrace.settings import parse_size, size_limits
from tests.recorder.harness import assert_clean, assert_inconclusive, finish

MIB = 2**20
# As Mountpoint for S3: nothing is renamed, and no file is written twice.
WRITE_ONCE = """
import errno, os, sys

def refuse(event, own):
    is_again = event == "open" and own[2] & os.O_WRONLY and "trace/" in str(own[0]) and os.path.exists(own[0])
    if is_again or event in ("os.rename", "os.utime") and "trace/" in str(own[0]):
        raise OSError(errno.EPERM if is_again else errno.ENOSYS, "refused")

sys.addaudithook(refuse)
"""
RECORD = "from ranktrace.launch.command import main; main()"
JOB = """
import ranktrace, torch
from ranktrace.runtime import state

for batch in torch.utils.data.DataLoader(range(40), 4):
    state.recording.write_now(60)
sys.exit(7)
"""


def test_a_full_disk_that_is_freed_in_time_costs_nothing(lab):
    (job,) = finish(lab.ranks(1, "outages:passes", "short"))
    assert lab.batches() == job.values("batch") and not job.warnings
    assert_clean(lab.trace())


@pytest.mark.parametrize("trouble, cause", [("long", "No space left on device"), ("stall", "stalled")])
def test_a_longer_outage_costs_only_the_steps_that_its_gap_names(lab, trouble, cause):
    healthy, troubled = finish(lab.ranks(2, "outages:passes", trouble))
    assert not healthy.warnings and len(troubled.warnings) == 1
    trace = lab.trace()
    began, gap = trace.run.all(Gap)
    assert (gap.rank, gap.cause, began.first_step, began.last_step) == (1, cause, gap.first_step, None)
    assert 10 < gap.first_step < gap.last_step <= 41
    held, delivered = lab.batches(rank=1), troubled.values("batch")
    assert all(batch in held for batch in delivered[: gap.first_step - 1] + delivered[gap.last_step :])
    assert not any(batch in held for batch in delivered[gap.first_step : gap.last_step - 1])
    assert not assert_inconclusive(trace).findings


def test_tokens_are_given_up_and_ids_are_not(lab):
    assert not lab.fork("outages:outgrows", max_size=2 * MIB, token_cap=MIB // 2).finish().warnings
    trace = lab.trace()
    assert sum(trace.source.sizes.values()) < MIB and sum(lab.batches(), []) == list(range(512))
    (step,) = (cap.step for cap in trace.run.all(TokenCap) if cap.step is not None)
    assert trace.table("sequences").select("tokens").count().collect().item() == 8 * (step - 1) > 0
    assert_inconclusive(trace)


def test_a_mount_that_cannot_append_or_rename(lab):
    command = [sys.executable, "-c", WRITE_ONCE + JOB]
    job = lab.command(sys.executable, "-c", WRITE_ONCE + RECORD, "record", "-o", "trace", "--", *command).finish(7)
    run = lab.trace().run
    assert not job.warnings and sum(lab.batches(), []) == list(range(40))
    assert list(run.statuses.values()) == [7] and run.processes[0].ended
    assert list(lab.folder.glob("trace/*/events-*.arrows")) and not list(lab.folder.glob("trace/*.part"))


def test_sizes():
    assert [parse_size(text) for text in ("3", "500M", "1.5 GiB", "2t")] == [3 * MIB, 500 * MIB, 1536 * MIB, 2**41]
    assert size_limits(None, None) == (8192 * MIB, 2048 * MIB)
    assert size_limits(100 * MIB, None) == (100 * MIB, 25 * MIB)
    assert size_limits(None, 5000 * MIB) == (20_000 * MIB, 5000 * MIB)
    assert size_limits(None, 0) == (8192 * MIB, 0)


@pytest.mark.parametrize(
    "options, reason",
    [("--max-size lots", "is no size"), ("--max-size 0", "at least 1 MiB"), ("--max-size 1G --token-cap 1G", "half")],
)
def test_a_bad_size_is_refused(lab, options, reason):
    job = lab.command(sys.executable, "-c", RECORD, "record", *options.split(), "--", "true")
    assert reason in job.finish(2).errors
