"""What the models and losses of a loader did with its batches, as far as the recorder's probes saw."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace.format.events import Model, Overlap, Probe, Scoring, Structure, Tokenizer
from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass
from ranktrace_analyzer.derived.ranks.failures import has_failed
from ranktrace_analyzer.reading.run import Run, derived

_SHIFTS = {"shifted": 1, "twice": 2}


class Loss(NamedTuple):
    batch: tuple[int, int, int]  # its rank, pass and number
    shifted: int  # its target is the field, so many positions on
    ignore: int
    reduced: bool
    classes: int


@dataclass
class Consumer:
    models: list[Model] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)  # whose target was the batch's labels
    token_losses: list[Loss] = field(default_factory=list)  # its tokens
    class_losses: list[Loss] = field(default_factory=list)  # one class a sample
    targets: Counter[str] = field(default_factory=Counter)  # by field: how often a loss or a model took it as labels
    all_classes: set[int] = field(default_factory=set)  # of every loss, whatever its target
    lookups: Counter[int] = field(default_factory=Counter)  # by its rows: how often an embedding got the batch's tokens
    embeds: bool = False  # some embedding was called
    inputs: set[str] = field(default_factory=set)  # how the model's input related to the batch's tokens
    given_labels: bool = False  # the model was given the batch's labels as they were
    edited_labels: bool = False  # it was given the batch's tokens with other labels
    decoder_inputs: set[str] = field(default_factory=set)  # how what an embedding got related to the batch's labels
    arguments: set[str] = field(default_factory=set)  # `positions` and `mask`, if the model was given them
    scorings: list[Scoring] = field(default_factory=list)

    @property
    def causal(self) -> bool:
        """Whether its class is named as a transformers language model, which shifts the labels that it is given."""
        return any(model.causal for model in self.models)

    @property
    def encoder_decoder(self) -> bool:
        return any(model.encoder_decoder for model in self.models)

    @property
    def changes_tokens(self) -> bool:
        """Whether the model embeds other tokens than the batch's."""
        return self.embeds and not (self.lookups or self.inputs)

    @property
    def embeddings(self) -> int | None:
        """The rows of the embedding that the tokens were seen to reach, or else of the largest."""
        if self.lookups:  # position ids may equal the tokens of a batch now and then
            return max(self.lookups, key=lambda size: (self.lookups[size], -size))
        return max((model.embeddings for model in self.models if model.embeddings), default=None)

    @property
    def knows_embedding(self) -> bool:
        """Whether `embeddings` is the one that the tokens reach."""
        sizes = {
            size for model in self.models if model.embeddings for size in (model.embeddings, model.smallest_embedding)
        }
        return bool(self.lookups) or len(sizes) == 1

    @property
    def ignored(self) -> set[int]:
        """The labels that its losses ignore."""
        return {loss.ignore for loss in self.losses}

    @property
    def takes_labels_as_given(self) -> bool:
        """Whether the batch's labels alone decide what is trained, so that no other field masks the loss."""
        if self.losses:
            return all(loss.reduced for loss in self.losses)
        return (self.causal or self.encoder_decoder) and self.given_labels and not self.edited_labels

    def overlaps(self, path: str | None, is_mask: bool = True) -> dict[tuple[int, int, int], Overlap]:
        """By rank, pass and batch: how the loss lay against a field. Of several terms, the one that fits best."""
        found: dict[tuple[int, int, int], Overlap] = {}
        for scoring in self.scorings:
            if (own := (scoring.masks if is_mask else scoring.labels).get(path or "")) is not None:
                batch = (scoring.rank, scoring.pass_id, scoring.batch)
                found[batch] = min(own, found.get(batch, own), key=lambda each: (each.outside, abs(each.offset)))
        return found

    @property
    def predicts_tokens(self) -> bool:
        """Whether some loss has a class for every token, and was not seen to take all the batch's tokens."""
        return self.embeddings in self.all_classes and not self.token_losses


def _fields(run: Run) -> dict[str, set[str | None]]:
    """The names of the fields that hold tokens, labels and classes."""
    names: dict[str, set[str | None]] = defaultdict(set)
    for structure in run.all(Structure):
        names["class"].add(structure.class_label)
        for stream in structure.streams:
            names["labels"].add(stream.shift_labels or stream.labels)
            names["tokens"].add(stream.tokens)
    names["tokens"] -= names["labels"]
    return names


@derived
def _consumers(run: Run) -> dict[Loader, Consumer]:
    found: dict[Loader, Consumer] = defaultdict(Consumer)
    epochs, names = epoch_of_pass(run), _fields(run)
    models = {(model.rank, model.id): model for model in run.all(Model)}
    used = [(epoch.loader, rank, number) for (rank, _), epoch in epochs.items() for number in epoch.passes[rank].models]
    for loader, rank, number in dict.fromkeys(used):
        if model := models.get((rank, number)):
            found[loader].models.append(model)
    whole_inputs = set()
    for probe in run.all(Probe):
        if (epoch := epochs.get((probe.rank, probe.pass_id))) is None:
            continue
        consumer, batch = found[epoch.loader], (probe.rank, probe.pass_id, probe.batch)
        related = {kind: how for path, how in probe.relations.items() for kind in names if path in names[kind]}
        if probe.given_to in ("loss", "model"):
            consumer.targets.update(probe.relations.keys())
        if probe.given_to == "input" and "tokens" in related:
            consumer.inputs.add(related["tokens"])
            whole_inputs.add(batch)
        elif probe.given_to == "embedding":
            consumer.embeds = True
            if "tokens" in related:
                consumer.lookups[probe.classes] += 1
            if "labels" in related:
                consumer.decoder_inputs.add(related["labels"])
        elif probe.given_to in ("positions", "mask"):
            consumer.arguments.add(probe.given_to)
        elif probe.given_to == "model":
            consumer.given_labels |= related.get("labels") == "same"
            consumer.edited_labels |= related.get("labels") != "same" and batch in whole_inputs
        elif probe.given_to == "loss":
            consumer.all_classes.add(probe.classes)
            lists = {"labels": consumer.losses, "tokens": consumer.token_losses, "class": consumer.class_losses}
            for kind, how in related.items():
                lists[kind].append(Loss(batch, _SHIFTS.get(how, 0), probe.ignore, probe.reduced, probe.classes))
    for scoring in run.all(Scoring):
        if epoch := epochs.get((scoring.rank, scoring.pass_id)):
            found[epoch.loader].scorings.append(scoring)
    return found


def consumer_of(run: Run, loader: Loader) -> Consumer:
    return _consumers(run)[loader]


def ranges_matter(run: Run) -> bool:
    """Whether an id that is out of range may be a fault. Otherwise it may be a number that the model never embeds."""
    return has_failed(run) or bool(run.all(Tokenizer))
