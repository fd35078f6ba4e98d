"""Run a program in NumPy, for work too small to repay compiling it.

Every array here has one more axis than its slot says: the last, which runs over lanes and has length 1 where all lanes
share the value. So one plan serves one dataset or any number of them. Edge cases are XLA's, not NumPy's.
"""
