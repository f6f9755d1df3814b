"""Megatron: its groups, and the corpora and weights of a blend."""

from types import ModuleType
from typing import Any

import numpy as np

from ranktrace.capture import datasets as views
from ranktrace.capture.datasets import Concatenation, View, select, view_of
from ranktrace.hooks.layout import record_team
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.stacks import Stack

HOOKS = {"megatron.core.parallel_state": "install_groups", "megatron.core.datasets.blended_dataset": "install_blends"}
# Not `tensor_parallel.data`, which broadcasts batches.
_LAYERS = (f"tensor_parallel.{name}" for name in ("cross_entropy", "layers", "mappings", "random", "utils"))
STACK = Stack(
    versions=("megatron.core",),
    internal_modules=tuple(f"megatron.core.{name}" for name in ("distributed", "optimizer", *_LAYERS)),
)


def install_groups(module: ModuleType) -> None:
    def groups_made(recording: Recording, *args: Any, **kwargs: Any) -> Watch:
        if (yield).error is None:
            record_team(recording, "replicas", module.get_data_parallel_group(), "Megatron")
            record_team(recording, "stages", module.get_pipeline_model_parallel_group(), "Megatron")
            record_team(recording, "slices", module.get_context_parallel_group(), "Megatron")

    watch(module, "initialize_model_parallel", groups_made)


def install_blends(module: ModuleType) -> None:
    views.resolvers.append(
        lambda dataset, may_copy: _view_of(dataset, may_copy) if type(dataset) is module.BlendedDataset else None
    )


def _view_of(blend: Any, may_copy: int) -> View | None:
    if blend.dataset_index is None:  # it loads its indices only when it is first read
        return None
    corpora = [view_of(corpus, 0, unwraps=False) for corpus in blend.datasets]
    starts = np.cumsum([0, *(corpus.length or 0 for corpus in corpora)])

    def read(blend: Any, positions: np.ndarray) -> np.ndarray:
        return starts[blend.dataset_index[positions]] + blend.dataset_sample_index[positions]

    view = select(Concatenation(corpora), blend, len(blend.dataset_index), read, may_copy)
    if all(corpus.is_whole for corpus in corpora) and len(view.roots) == len(corpora):
        view.weights = list(map(float, blend.weights))
    return view
