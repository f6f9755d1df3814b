"""Says of each finding which lines of the user's files it is about, or else what its indices are not."""

from ranktrace_analyzer.derived.loaders.epochs import Loader, loaders
from ranktrace_analyzer.derived.origins.files import Origin, by_index, sources
from ranktrace_analyzer.derived.origins.rows import name_origins, origins_of
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.wording import agree
from ranktrace_analyzer.reading.run import Run


def _caveat(run: Run, loader: Loader) -> str | None:
    is_processed = any(root.processed for root in loader.first.info.roots)
    if is_processed or any(source.name and source.rows for source in sources(run).values()):
        return "sample numbers are indices of the processed data, and may be other rows in your files"
    return None


def add_origins(run: Run, finding: Finding) -> None:
    loader = next((each for each in loaders(run) if each.name == finding.dataset), None)
    found: dict[int, list[Origin]] = {}
    if finding.root is not None:
        found = {index: [origin] for index, origin in by_index(run, finding.root, finding.samples).items()}
    elif loader is not None and finding.samples:
        found = origins_of(run, loader, finding.samples)
        if not found and not finding.cause and (caveat := _caveat(run, loader)) and caveat not in finding.notes:
            finding.notes = [*finding.notes, caveat]
    if not found:
        return
    origins = sorted({origin for own in found.values() for origin in own})
    finding.origins = [origin._asdict() for origin in origins]
    if len(found) == finding.count:
        subject = agree(len(found), "it is", "they are")
    else:
        subject = f"{len(found):,} of them {agree(len(found), 'is', 'are')}"
    if len(origins) > len(found):
        subject += " made of"
    finding.notes = [*finding.notes, f"{subject} {name_origins(origins)}"]
