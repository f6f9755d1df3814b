"""Rules on rows of tokens. `judging` and `faulty_rows` hold what they share with the chat rules."""
