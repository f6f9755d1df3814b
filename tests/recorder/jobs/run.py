"""Runs one job: `run.py module:function ARGUMENT...`."""

import importlib
import sys


def run(name, *arguments):
    module, function = name.split(":")
    getattr(importlib.import_module(module), function)(*arguments)


if __name__ == "__main__":
    run(*sys.argv[1:])
