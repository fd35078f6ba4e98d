"""A regression's estimator, and the results that it returns."""
