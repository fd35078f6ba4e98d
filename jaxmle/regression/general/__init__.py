"""A regression of any density. `solver.py` fits it: directly if it has no effects, and otherwise by `integrals`."""
