"""A skipped backward pass, where the other rank was killed before it wrote any batch."""

import pytest

from ranktrace.format.arrow import build_from_rows
from tests.support.written import Job

FRAMES = [{"file": "/code/job.py", "line": 7, "function": "main", "library": False}]
MODEL = {"id": 0, "kind": "Net", "inner": 0, "embeddings": None, "synced": True, "replicas": [0, 1], "peers": None}


def died(folder, skipped):
    job = Job(folder, 2)
    job.event(1, "stall", seconds=2, frames=FRAMES)
    job.evaluate([range(8)], batch_size=1)
    job.events[0] = [(time, kind, data.replace('"evaluate"', "null")) for time, kind, data in job.events[0]]
    job.event(0, "model", **MODEL, encoder_decoder=False, causal=False, stop=[])
    calls = [(batch, 1.0 + batch, batch, 0, True, True, False, 0, batch, True) for batch in range(8)]
    made = [batch for batch in range(8) if batch not in skipped]
    updates = [(kind, 1.0 + batch, batch, 0, batch) for batch in made for kind in ("backward", "step")]
    job.tables[0] |= {"calls": [build_from_rows("calls", calls)], "updates": [build_from_rows("updates", updates)]}
    (folder / "launch-launch.json").write_text('{"launch": "launch", "status": 1}')
    return job.trace(unended=(0, 1)).check(select=["uneven-steps", "crash"])


@pytest.mark.parametrize("skipped, samples", [([3], [3]), ([], None), ([0, 2, 4, 6], None)])
def test_one_rank_alone_shows_it(skipped, samples, tmp_path):
    report = died(tmp_path, skipped)
    found = [(each.severity, each.samples) for each in report.faults if each.rule == "uneven-steps"]
    assert found == ([("warning", samples)] if samples else [])
    assert "rank 1: running, with no batch in the trace" in str(report)
