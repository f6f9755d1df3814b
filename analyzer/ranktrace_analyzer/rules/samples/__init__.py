"""Rules on which samples reach which rank, and in what batches."""
