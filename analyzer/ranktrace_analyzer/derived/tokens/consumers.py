"""What the models and losses of a loader did with its batches, as far as the recorder's probes saw."""

from collections import defaultdict
from dataclasses import dataclass, field

from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass
from ranktrace_analyzer.derived.ranks.failures import has_failed
from ranktrace_analyzer.reading.processes import Event
from ranktrace_analyzer.reading.run import Run, derived


@dataclass
class Consumer:
    models: list[Event] = field(default_factory=list)
    # Losses whose target was the batch's labels. `relation` is `same`, or `shifted` by one position.
    losses: list[Event] = field(default_factory=list)
    token_losses: list[Event] = field(default_factory=list)  # the same where the target was its tokens
    class_losses: list[Event] = field(default_factory=list)  # and where it was one class a sample
    inputs: set[str] = field(default_factory=set)  # how the model's input related to the batch's tokens
    given_labels: bool = False  # the model was given the batch's labels as they were
    edited_labels: bool = False  # it was given the batch's tokens with other labels

    @property
    def causal(self) -> bool:
        """Whether it is a transformers language model, which shifts the labels that it is given."""
        return any(model["causal"] for model in self.models)

    @property
    def encoder_decoder(self) -> bool:
        return any(model["encoder_decoder"] for model in self.models)

    @property
    def embeddings(self) -> int | None:
        return max((model["embeddings"] for model in self.models if model["embeddings"]), default=None)

    @property
    def ignored(self) -> set[int]:
        """The labels that its losses ignore."""
        return {loss["ignore"] for loss in self.losses}


def _fields(run: Run) -> dict[str, set[str]]:
    """The names of the fields that hold tokens, labels and classes."""
    names: dict[str, set[str]] = defaultdict(set)
    for event in run.events("structure"):
        names["class"].add(event["class_label"])
        for stream in event["streams"]:
            names["labels"].add(stream.get("shift_labels") or stream.get("labels"))
            names["tokens"].add(stream["tokens"])
    names["tokens"] -= names["labels"]
    return names


@derived
def _consumers(run: Run) -> dict[Loader, Consumer]:
    found: dict[Loader, Consumer] = defaultdict(Consumer)
    epochs, names = epoch_of_pass(run), _fields(run)
    models = {(event["rank"], event["id"]): event for event in run.events("model")}
    used = {
        (epoch.loader, rank, number): None
        for (rank, _), epoch in epochs.items()
        for number in epoch.passes[rank].models
    }
    for loader, rank, number in used:
        if model := models.get((rank, number)):
            found[loader].models.append(model)
    whole_inputs = set()
    for probe in run.events("loss"):
        if (epoch := epochs.get((probe["rank"], probe["pass_id"]))) is None:
            continue
        consumer, batch = found[epoch.loader], (probe["rank"], probe["pass_id"], probe["batch"])
        related = {kind: how for path, how in probe["relations"].items() for kind in names if path in names[kind]}
        if probe["given_to"] == "input" and "tokens" in related:
            consumer.inputs.add(related["tokens"])
            whole_inputs.add(batch)
        elif probe["given_to"] == "model":
            consumer.given_labels |= related.get("labels") == "same"
            consumer.edited_labels |= related.get("labels") != "same" and batch in whole_inputs
        elif probe["given_to"] == "loss":
            lists = {"labels": consumer.losses, "tokens": consumer.token_losses, "class": consumer.class_losses}
            for kind, how in related.items():
                lists[kind].append(probe | {"relation": how})
    return found


def consumer_of(run: Run, loader: Loader) -> Consumer:
    return _consumers(run)[loader]


def ranges_matter(run: Run) -> bool:
    """Whether an id that is out of range may be a fault. Otherwise it may be a number that the model never embeds."""
    return has_failed(run) or bool(run.events("tokenizer"))
