"""Tables and facts that are worked out once for each run, and shared by rules and views."""
