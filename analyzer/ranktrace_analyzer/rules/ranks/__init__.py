"""Rules on collectives, and on how a run ends."""
