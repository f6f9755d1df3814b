"""Runs rules and comes to a verdict."""
