"""Words for a run across all its restarts."""

from collections.abc import Iterator

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.steps import updates
from ranktrace_analyzer.derived.samples.history import Account, accounts, lineage_of, resumed_from
from ranktrace_analyzer.findings.wording import agree, count_of, list_numbers
from ranktrace_analyzer.reading.run import Run


def _steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"


def describe_account(epoch: Epoch, account: Account, with_samples: bool = False) -> str:
    twice = f"{len(account.twice):,} more than once" if account.twice else "none twice"
    twice += f" ({list_numbers(account.twice)})" if account.twice and with_samples else ""
    never = f"{len(account.never):,} never" if account.never else "none left out"
    if account.never and with_samples and epoch.first.info.view is None:
        never += f" ({list_numbers(account.never)})"
    trained = f"{account.trained:,} of {count_of(account.length, 'sample')} trained"
    return f"{trained}, {twice}, {never}" if account.is_finished else f"{trained} so far, {twice}"


def summary_of_restarts(run: Run) -> Iterator[str]:
    """Of the worst epoch that they cut."""
    if found := accounts(run):
        epoch, account = max(reversed(found), key=lambda each: len(each[1].twice) + len(each[1].never))
        yield f"an epoch across {count_of(len(account.chain), 'resume')}: {describe_account(epoch, account)}"


def restart_facts(run: Run) -> Iterator[tuple[str, str]]:
    runs = lineage_of(run)
    for number, (each, following) in enumerate(zip(runs, [*runs[1:], None]), 1) if len(runs) > 1 else ():
        steps = updates(each, "step")["step"].unique().sort().to_list()
        checkpoint = resumed_from(following) if following else None
        kept = [step for step in steps if checkpoint is None or step < checkpoint.step]
        parts = [_steps(kept[0], kept[-1])] if kept else ["no step"]
        if lost := steps[len(kept) :]:
            were = agree(len(lost), "was", "were")
            parts.append(f"{_steps(lost[0], lost[-1])} came after the checkpoint, and {were} given up")
        yield f"start {number}", "; ".join(parts)
    for epoch, account in accounts(run):
        cuts = list_numbers(checkpoint.step for checkpoint in account.chain)
        yield f"epoch resumed at step {cuts}", describe_account(epoch, account, with_samples=True)
