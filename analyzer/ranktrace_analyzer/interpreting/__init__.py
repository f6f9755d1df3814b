"""Decides what the recorder's evidence means, before anything is derived from it: role markers, and spare fields.

The user's `--role`, `--field` and `--tokenizer` come in here. The result is a `Run` like any other, so rules and
bundles see only the conclusions.
"""
