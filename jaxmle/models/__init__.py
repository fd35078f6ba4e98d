"""Ready-made models: each builds an objective for the core."""
