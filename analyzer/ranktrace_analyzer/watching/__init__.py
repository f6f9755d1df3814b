"""Follows a trace folder while its job runs."""
