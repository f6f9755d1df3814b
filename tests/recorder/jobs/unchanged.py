"""Jobs that look at their own process: at functions, warnings, threads, the stack, and what stays alive."""

import copy
import gc
import importlib
import inspect
import pickle
import sys
import threading
import traceback
import types
import typing
import warnings
import weakref

import numpy as np
import torch
from parts import Learner, Numbered, say
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

CODE_FACTS = ("co_name", "co_varnames", "co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_nlocals")
ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__annotations__")
LOOKS = {
    **{name: lambda function, name=name: getattr(function.__code__, name) for name in CODE_FACTS},
    **{name: lambda function, name=name: getattr(function, name) for name in ATTRIBUTES},
    "flags": lambda function: function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
    "class": lambda function: function.__class__,
    "argspec": inspect.getfullargspec,
    "signature": inspect.signature,
    "own signature": lambda function: inspect.signature(function, follow_wrapped=False),
    "source": inspect.getsource,
    "module": inspect.getmodule,
    "hints": typing.get_type_hints,
    "kind": lambda function: (inspect.isfunction(function), inspect.isbuiltin(function), inspect.isroutine(function)),
    "generator": inspect.isgeneratorfunction,
    "binds": lambda function: inspect.ismethod(type("Holder", (), {"own": function})().own),
}


def look(how, function):
    try:
        return repr(how(function))
    except Exception as error:
        return type(error).__name__


def stand_ins():
    """Each function that stands in the place of a library's, with its original."""
    from ranktrace.runtime.disguise import _Native

    for each in gc.get_objects():
        if issubclass(type(each), _Native):
            yield each, each.__wrapped__
        elif type(each) is types.FunctionType and "__prepare_scriptable__" in vars(each):
            yield each, each.__prepare_scriptable__()


def introspects(*modules):
    from ranktrace.runtime import guard

    for module in modules:
        importlib.import_module(module)
    replaced = list(stand_ins())
    differences = [
        (repr(original), name)
        for wrapper, original in replaced
        for name, how in LOOKS.items()
        # A method of Tensor that is written in C binds to tensors alone, and its stand-in as any function does.
        if look(how, wrapper) != look(how, original) and (name, type(original)) != ("binds", types.MethodDescriptorType)
    ]
    differences += [(repr(wrapper), "copy") for wrapper, _ in replaced if copy.deepcopy(wrapper) is not wrapper]
    named = (torch.load, DataLoader.__init__, np.save, sys.exit, nn.functional.cross_entropy)
    pickled = all(pickle.loads(pickle.dumps(function)) is function for function in named)
    say(wrapped=len(replaced), differences=differences, missing=guard.missing_hooks, pickled=pickled)


def chooses_options_by_signature():
    config = {"batch_size": 8, "drop_last": True, "learning_rate": 0.1}
    for known in (DataLoader.__init__.__code__.co_varnames, inspect.getfullargspec(DataLoader.__init__).args):
        loader = DataLoader(range(20), **{name: value for name, value in config.items() if name in known})
        say(batches=[batch.tolist() for batch in loader])
    DataLoader.__init__.__defaults__ = (10, *DataLoader.__init__.__defaults__[1:])
    say(batches=len(list(DataLoader(range(20)))))
    try:
        DataLoader(range(20), learning_rate=0.1)
    except TypeError as error:
        say(error=str(error))
    say(hooks=[module.excepthook is module.__excepthook__ for module in (sys, threading)])


def warns():
    class Deprecated(Numbered):
        def __len__(self):
            warnings.warn("from len", stacklevel=5)
            return 8

    def collate(samples):
        warnings.warn("from a collator", stacklevel=2)
        return samples

    class Old(nn.Linear):
        def forward(self, x):
            warnings.warn("from a model", stacklevel=4)
            return x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nn.functional.nll_loss(torch.zeros(1, 2), torch.zeros(1).long(), reduce=False)
        list(DataLoader(range(1), collate_fn=collate))
        Old(1, 1)(1)
        loader = DataLoader(range(8), 4)
        loader.batch_sampler.sampler.data_source = Deprecated(8)
        len(loader)
    say(warnings=[(str(each.message), each.filename, each.lineno) for each in caught])


def fails():
    try:
        list(DataLoader(range(4), collate_fn=lambda _: torch.load("absent.pt")))
    except FileNotFoundError as error:
        frames = traceback.extract_tb(error.__traceback__)
        inspect.getinnerframes(error.__traceback__)
        say(quoted=[(frame.name, frame.line) for frame in frames if frame.line])


def recurses():
    class Tree(nn.Linear):
        def forward(self, depth):
            return self(depth - 1) + 1 if depth else 0

    def fits(depth):
        try:
            return tree(depth) == depth
        except RecursionError:
            return False

    tree = Tree(1, 1)
    say(deepest=max(filter(fits, range(100, 340))))


def joins_threads():
    Learner().fit(DataLoader(Numbered(4096), 2048))
    say(threads=[thread.name for thread in threading.enumerate()], count=threading.active_count())


def lets_go():
    """Each kind of thing that passes a hook, made, used and dropped."""
    watched = {}

    def watch(name, value):
        watched[f"{name} {len(watched)}"] = weakref.ref(value)
        return value

    def use():
        model = watch("model", nn.Linear(4, 3))
        optimizer = watch("optimizer", torch.optim.SGD(model.parameters(), 0.1))
        rollouts = [watch("sample", torch.randn(4)) for _ in range(8)]
        order = watch("indices", torch.randperm(200_000) % 8)
        datasets = (rollouts, tuple(rollouts), ConcatDataset([rollouts, rollouts]))
        for dataset in (*datasets, watch("subset", Subset(rollouts, order))):
            draws = [watch("draw", torch.arange(4)), watch("draw", torch.arange(4, 8))]
            loader = watch("loader", DataLoader(dataset, batch_sampler=draws))
            for batch in loader:
                watch("output", model(watch("batch", batch))).sum().backward()
                optimizer.step()
        with torch.no_grad():
            torch.save([watch("result", model(batch)) for batch in DataLoader(rollouts, 4)], "scores.pt")

    use()
    gc.collect()
    say(watched=len(watched), alive=[name for name, reference in watched.items() if reference() is not None])


def lets_go_of_its_tokenizer():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer("first use")
    tokenizer.pad_token = tokenizer.eos_token
    rows = tokenizer(["a few words", "more"], padding=True, return_tensors="pt")["input_ids"]
    reference, state = weakref.ref(tokenizer), weakref.ref(vars(tokenizer).setdefault("mine", torch.zeros(1)))
    del tokenizer
    gc.collect()
    say(alive=[reference() is not None, state() is not None])
    list(DataLoader(rows, 2))
