import signal
from collections.abc import Iterator

from ranktrace.format.events import PassBegan
from ranktrace_analyzer.derived.loaders.epochs import epoch_of_pass
from ranktrace_analyzer.derived.ranks.endings import endings, last_samples, long_stall
from ranktrace_analyzer.derived.ranks.failures import Failure, exit_status, fatal_failures, frame_name
from ranktrace_analyzer.derived.samples.indices import fetched_indices
from ranktrace_analyzer.findings.evidence import Lines
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_numbers, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.window_steps import stops_early
from ranktrace_analyzer.rules.ranks.describing import describe_batch, describe_endings
from ranktrace_analyzer.rules.rule import rule

_SHOWN_FRAMES = 4
_NOTHING_READ = "an attempt has none of these steps"


def _traceback(failure: Failure) -> Lines:
    origin = failure.origin
    frames = origin.frames
    own = [frame for frame in frames if not frame.library][-_SHOWN_FRAMES:]
    lines = []
    for frame in own + [frame for frame in frames[-1:] if frame.library]:
        lines.append(f"{frame_name(frame)} in {frame.function}")
        lines += [f"    {frame.source}"] if frame.source else []
    message = (origin.message or "").strip().partition("\n")[0][:300]
    return Lines([*lines, f"{origin.type}: {message}" if message else origin.type])


def _fetching(run: Run, failure: Failure) -> tuple[str, list[int], str | None]:
    """What a rank was doing, the root indices being fetched, and their dataset."""
    if failure.rank is None:
        return "", [], None
    if fetch := failure.fetch:
        epoch = epoch_of_pass(run).get((failure.rank, fetch.place[0]))
        samples = [sample for sample in fetched_indices(run, failure.rank, fetch) if sample >= 0]
        samples = [fetch.index] if fetch.index is not None and fetch.index in samples else samples
        worker = f" in loader worker {fetch.worker}" if fetch.worker >= 0 else ""
        what = name_numbers("sample", samples) if samples else f"batch {fetch.place[1]}"
        return f" while fetching {what}{worker}", samples, epoch.loader.name if epoch else None
    ending = endings(run)[failure.rank]
    if ending.epoch is None and run.window and run.window.start:
        return "", [], None  # its batches lie before the window
    if ending.epoch is None:
        began = run.processes[failure.rank].all(PassBegan)
        return " before the first batch" if began else " before any loader was read", [], None
    return f" {'on' if ending.batch == 0 else 'after'} {describe_batch(run, failure.rank)}", [], None


def _exception(run: Run, failures: list[Failure]) -> Finding:
    first = failures[0]
    alike = [each for each in failures if (each.origin.type, each.line) == (first.origin.type, first.line)]
    ranks = [each.rank for each in alike if each.rank is not None]
    doing, samples, dataset = _fetching(run, first)
    # What is said of the first rank holds for all, unless it names that rank's own samples.
    names_samples = samples or (not first.fetch and first.rank is not None and last_samples(run, first.rank))
    everywhere = not names_samples and len({endings(run)[rank] for rank in ranks}) == 1
    who = "the job" if first.rank is None else name_ranks(ranks if everywhere else [first.rank])
    notes = []
    if not everywhere and (others := [rank for rank in ranks if rank != first.rank]):
        notes.append(f"{name_ranks(others)} failed at the same line")
    if first.fetch and first.rank is not None and endings(run)[first.rank].epoch:
        notes.append(f"its last batch was {describe_batch(run, first.rank)}")
    later = [each for each in failures if each not in alike and each.rank is not None]
    notes += [f"rank {each.rank} then raised {each.origin.type} at {each.line}" for each in later if not each.waited][
        :3
    ]
    unended = [rank for rank, process in run.processes.items() if not process.ended and rank not in ranks]
    if stopped := {*unended, *(each.rank for each in later if each.waited and each.rank is not None)}:
        notes.append(f"{name_ranks(stopped)} then lost the connection or got stopped: a consequence, not a cause")
    return Finding(
        f"{who} failed with {first.origin.type}{doing}",
        ranks=ranks,
        dataset=dataset,
        samples=samples,
        where=first.line,
        evidence=[_traceback(first)],
        notes=notes,
    )


def _ending(run: Run, failures: list[Failure], status: int | None) -> str:
    if failures:
        # A rank that times out closes its connections, and its peers may raise for that before it does.
        if late := [failure.rank or 0 for failure in failures if "timeout" in failure.event.signs]:
            return f"the run hung, and {name_ranks(late[:1])} timed out"
        return "a rank died with no exception of its own" if failures[0].event.signs else "the run was interrupted"
    # NCCL's watchdog aborts a rank that waits too long, with no exception.
    hung = "the run hung, and then " if all(long_stall(run, rank) for rank in run.ranks) else ""
    if status is not None and status < 0:
        names = {int(number): number.name for number in signal.Signals}
        return f"{hung or 'the run '}was killed by {names.get(-status, f'signal {-status}')}"
    return f"{hung}the command exited with status {status}, and no rank raised an exception"


@rule
def crash(run: Run) -> Iterator[Outcome]:
    """The run failed, hung or was killed.

    ## What it checks

    It names the first exception in time, also inside a loader worker, with the samples being fetched and the last
    batch delivered. Other ranks' connection errors are consequences. For a run that hung or was killed, it says where
    each rank stopped, and after which samples.

    ## Usual causes

    - One bad sample. The rank that meets it fails, and the others lose their connection.
    - Ranks that wait in different places: see `uneven-steps` and `collective-mismatch`.
    - A rank that was killed for its memory use.

    ## How to fix it

    Read the other findings first: they often name the cause. `ranktrace show --sample N` shows a sample.

    ## What it leaves alone

    Exceptions that the job caught, and `sys.exit(0)`.
    """
    if stops_early(run.window):
        yield Skipped("the run's end lies outside these steps") if run.window else Inapplicable(_NOTHING_READ)
        return
    failures, status = fatal_failures(run), exit_status(run)
    unended = [rank for rank, process in run.processes.items() if not process.ended]
    if failures and not failures[0].waited:
        yield _exception(run, failures)
    elif failures or status:
        yield Finding(
            _ending(run, failures, status),
            ranks=[failure.rank for failure in failures if failure.rank is not None] or unended or run.ranks,
            evidence=[describe_endings(run)],
        )
    elif unended and status is None:
        yield Finding("the trace stops before the run ends", "note", unended, evidence=[describe_endings(run)])
        yield Skipped("the trace does not show how the run ended")
    elif status is None and run.missing_ranks:
        yield Skipped("the trace does not show how the missing ranks ended")
    else:
        yield Verified(f"{count_of(len(run.ranks), 'rank')} ended with no exception", None, len(run.ranks), run.world)
