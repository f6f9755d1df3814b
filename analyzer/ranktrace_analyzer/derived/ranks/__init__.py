"""What ranks did together, and how each ended."""
