"""Rules on final results."""
