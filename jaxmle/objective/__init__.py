"""The functions that the solver maximizes."""
