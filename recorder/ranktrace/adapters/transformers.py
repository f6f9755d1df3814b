"""Transformers: the live tokenizer, Trainer's step and phase, and the rows that its evaluation loop returns."""

from types import ModuleType
from typing import Any

from ranktrace.capture import tokenizer_facts
from ranktrace.runtime import state
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.stacks import Stack

HOOKS = {
    "transformers.generation.utils": "install_generation",
    "transformers.modeling_utils": "install_models",
    "transformers.tokenization_utils_base": "install_tokenizers",
    "transformers.trainer": "install_trainer",
}
STACK = Stack(packages=("transformers",), versions=("trl",))


def install_tokenizers(module: ModuleType) -> None:
    for name in ("__init__", "__call__", "encode", "pad"):
        watch(module.PreTrainedTokenizerBase, name, _tokenizer_used)
    watch(module.PreTrainedTokenizerBase, "apply_chat_template", _template_applied)


def install_models(module: ModuleType) -> None:
    watch(module.PreTrainedModel, "post_init", _model_made)


def install_generation(module: ModuleType) -> None:
    from ranktrace.hooks.model import model_called

    watch(module.GenerationMixin, "generate", model_called)


def install_trainer(module: ModuleType) -> None:
    watch(module.Trainer, "train", _training)
    watch(module.Trainer, "evaluation_loop", _evaluating)


def _model_made(recording: Recording, model: Any, /, *args: Any, **kwargs: Any) -> None:
    # The first batches may be written before any model is called, and their labels may be a decoder's.
    if recording.consumed is None:
        recording.encoder_decoder = bool(getattr(model.config, "is_encoder_decoder", False))


def _tokenizer_used(recording: Recording, tokenizer: Any, /, *args: Any, **kwargs: Any) -> Watch:
    if not tokenizer_facts.is_latest(tokenizer) and (yield).error is None:
        tokenizer_facts.announce(tokenizer)


def _template_applied(recording: Recording, tokenizer: Any, /, *args: Any, **kwargs: Any) -> None:
    tokenizer_facts.announce(tokenizer, kwargs.get("chat_template"))


def _announce_tokenizer(trainer: Any) -> None:
    processor = vars(trainer).get("processing_class", vars(trainer).get("tokenizer"))
    tokenizer = getattr(processor, "tokenizer", processor)
    if hasattr(tokenizer, "added_tokens_decoder"):
        # TRL may train with a template of its own, and a cached dataset never applies it in this process.
        own = vars(trainer).get("chat_template") or (
            None if processor is tokenizer else vars(processor).get("chat_template")
        )
        tokenizer_facts.announce(tokenizer, own)


def _evaluation_loaders(trainer: Any) -> list[Any]:
    """Trainer makes them only when it evaluates."""
    if isinstance(datasets := trainer.eval_dataset, dict):
        return [trainer.get_eval_dataloader(dataset) for dataset in datasets.values()]
    return [] if datasets is None else [trainer.get_eval_dataloader()]


def _training(recording: Recording, trainer: Any, /, *args: Any, **kwargs: Any) -> Watch:
    _announce_tokenizer(trainer)
    recording.library_step = lambda: trainer.state.global_step + 1
    recording.library_phase = lambda: None if state.thread.scoring is None else "evaluate"
    recording.library_loaders = lambda: _evaluation_loaders(trainer)
    _, error = yield
    recording.optimizer_steps = trainer.state.global_step
    recording.library_step = recording.library_phase = recording.library_loaders = None


def _evaluating(recording: Recording, trainer: Any, /, *args: Any, **kwargs: Any) -> Watch:
    from ranktrace.capture.predictions import record_result

    _announce_tokenizer(trainer)
    outer, state.thread.scoring = state.thread.scoring, {}
    output, error = yield
    state.thread.scoring = outer
    if error is None and output.predictions is not None:
        predicting = kwargs.get("description", args[1] if len(args) > 1 else None) == "Prediction"
        name, how = ("Trainer.predict", "returned") if predicting else ("Trainer.evaluate", "scored")
        predictions = output.predictions[:2] if isinstance(output.predictions, tuple) else output.predictions
        record_result(recording, name, how, {"predictions": predictions, "labels": output.label_ids})
