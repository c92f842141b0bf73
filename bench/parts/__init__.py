"""One module for each part, with a function `run` that prints its tables."""
