"""Compares two runs: their settings, samples, order, tokens, masks and results."""
