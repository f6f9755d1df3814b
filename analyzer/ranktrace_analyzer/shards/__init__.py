"""How an epoch was shared among ranks: what its samplers claim, and what was delivered."""
