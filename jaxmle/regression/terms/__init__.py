"""The random terms of a regression. `base.py` says what each must answer, and `build.py` makes them from a formula."""
