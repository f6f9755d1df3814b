"""Rules on the turns of conversations."""
