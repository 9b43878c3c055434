"""The functions that implement the commands. Each returns a result object."""
