"""Evaluate a log-likelihood with a `lax.scan` in NumPy, with its exact gradient and Hessian and nothing compiled.

The program is read as a formula for one step (`reading`), in single numbers (`graph`). Only the loop's states must be
found in order (`states`). Given those, their derivatives obey linear recurrences, which LAPACK solves (`bands`), and
all else is computed for many steps at once (`sums`, `objective`).
"""
