"""The calls that fit a hand-written likelihood."""
