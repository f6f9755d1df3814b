"""The trace format. The recorder writes it, the analyzer reads it, and docs/trace-format.md is made from it."""
