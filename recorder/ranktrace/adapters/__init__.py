"""One module for each library that the torch hooks do not cover. None imports its library."""
