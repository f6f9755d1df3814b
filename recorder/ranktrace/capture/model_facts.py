"""Describes a model once: its sizes, its special ids, and the ranks that it shares gradients or weights with."""

from typing import Any

import torch

from ranktrace.format.events import Model
from ranktrace.runtime import stacks
from ranktrace.runtime.recording import Recording

_NOT_A_MODEL = -1
_PLACEHOLDERS = [f"{medium}_token_{end}" for medium in ("image", "video", "audio") for end in ("id", "index")]


def _kinds(module: Any) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def model_number(recording: Recording, module: Any) -> int | None:
    """None for a module with no parameters: a loss, a metric or a transform."""
    number = recording.objects.get(module)
    if number is None:
        number = recording.objects.set(module, _NOT_A_MODEL)
        if next(torch.nn.Module.parameters(module), None) is not None:
            number = recording.objects.set(module, recording.number("model"))
            _describe(recording, module, number)
    return None if number == _NOT_A_MODEL else number


class Embeddings(dict[int, int]):
    """By model: the rows of its largest embedding."""


class Vocabularies(set[int]):
    """The models whose last linear layer has an output for each row of an embedding."""


def _ids(*holders: Any, name: str) -> list[int]:
    values = [getattr(holder, name, None) for holder in holders]
    found = [value for entry in values for value in (entry if isinstance(entry, list) else [entry])]
    return sorted({value for value in found if type(value) is int})


def _describe(recording: Recording, module: Any, number: int) -> None:
    modules = list(torch.nn.Module.modules(module))
    inner = module
    while _kinds(inner).intersection(stacks.known.model_wrappers) and inner._modules:
        inner = next(iter(inner._modules.values()))
    pretrained = next((each for each in modules if "PreTrainedModel" in _kinds(each)), None)
    config = getattr(pretrained, "config", None)
    encoder_decoder = recording.encoder_decoder = bool(getattr(config, "is_encoder_decoder", False))
    ddp = next((each for each in modules if "DistributedDataParallel" in _kinds(each)), None)
    synced = any(_kinds(each).intersection(stacks.known.data_parallel) for each in modules)
    # Weights that are split over a mesh, and not by FSDP, make the mesh's ranks model-parallel peers.
    meshes = (getattr(weight, "device_mesh", None) for weight in torch.nn.Module.parameters(module))
    mesh = None if synced else next((mesh for mesh in meshes if mesh is not None), None)
    sizes = [each.num_embeddings for each in modules if isinstance(each, torch.nn.Embedding)]
    if sizes:
        recording.notes(Embeddings)[number] = max(sizes)
    heads = [each.out_features for each in modules if isinstance(each, torch.nn.Linear)]
    if heads and heads[-1] in sizes:
        recording.notes(Vocabularies).add(number)
    described = Model(
        id=number,
        kind=type(inner if pretrained is None else pretrained).__name__,
        inner=number if inner is module else model_number(recording, inner),
        embeddings=max(sizes, default=None),
        smallest_embedding=min(sizes, default=None),
        synced=synced,
        replicas=torch.distributed.get_process_group_ranks(ddp.process_group) if ddp is not None else None,
        peers=mesh.mesh.flatten().tolist() if mesh is not None else None,
        encoder_decoder=encoder_decoder,
        causal=not encoder_decoder
        and any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in _kinds(pretrained)),
        start=_ids(config, name="bos_token_id"),
        stop=_ids(config, getattr(pretrained, "generation_config", None), name="eos_token_id"),
        decoder_start=next(iter(_ids(config, name="decoder_start_token_id")), None) if encoder_decoder else None,
        placeholders=sorted({token for name in _PLACEHOLDERS for token in _ids(config, name=name)}),
    )
    recording.event(described)
