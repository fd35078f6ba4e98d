"""The search for the highest maximum, and for variances that belong at zero. `steps.py` gives its order."""
