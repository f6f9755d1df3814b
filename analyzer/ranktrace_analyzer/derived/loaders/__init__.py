"""Loaders and their passes: epochs, steps, samplers, batch structures, and how the ranks work together."""
