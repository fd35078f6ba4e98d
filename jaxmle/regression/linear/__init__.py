"""The linear mixed model. `solver.py` fits it, and `design.py` chooses among the ways to its likelihood."""
