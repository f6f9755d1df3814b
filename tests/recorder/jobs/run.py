"""Runs one job: `run.py module:function ARGUMENT...`."""

import importlib
import os
import sys


def run(name, *arguments):
    module, function = name.split(":")
    getattr(importlib.import_module(module), function)(*arguments)
    # Freeing a gloo group sometimes deadlocks or aborts, recorded or not, so a job that had one ends without that.
    if getattr(sys.modules.get("parts"), "HELD_GROUPS", None):
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    run(*sys.argv[1:])
