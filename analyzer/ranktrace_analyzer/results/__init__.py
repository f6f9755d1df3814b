"""Traces each row of a final result back to the sample that it was computed from."""
