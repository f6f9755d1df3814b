"""One module for each library that the torch hooks do not cover. None imports its library.

`HOOKS` names the library's modules, each with the function to run when the job has imported it, or "" for none. It is
read as text at start-up, so it must be a plain literal. `STACK` holds the library's names.
"""
