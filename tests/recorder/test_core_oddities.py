"""Odd batches and odd uses of torch neither break the job nor leave a gap."""

from tests.recorder.harness import finish


def test_odd_batches_pass_through_untouched(lab):
    (job,) = finish(lab.ranks(1, "odd:batches"))
    assert [facts["name"] for facts in job.said if not facts["fine"]] == [], job.errors
    assert lab.batches() == [[0, 1, 2, 3], [4, 5, 6, 7], [0], [1]] * len(job.said)
    report = lab.trace().check()
    assert not report.doubts, report


def test_loaders_drained_by_several_threads(lab):
    assert not lab.fork("odd:threads").finish().warnings
    assert lab.batches() == [[index, index + 1] for index in range(0, 400, 2)] * 3


def test_vmap_tracing_scripting_and_export_see_no_recorder(lab):
    plain, recorded = finish([lab.fork("odd:transforms", trace=trace) for trace in (None, "trace")])
    assert plain.said == recorded.said
    assert plain.errors == recorded.errors
    assert lab.batches() == recorded.values("batch")
