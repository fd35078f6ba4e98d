"""`distribution`: a named distribution fitted to a sample."""
