"""Rules about the loss: its values, the positions that it scores, and their weight."""
