"""Hooks on torch itself. Each module watches one part of it."""
