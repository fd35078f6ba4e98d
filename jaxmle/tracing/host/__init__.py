"""Run a program in NumPy, for work too small to repay compiling it.

Every array here has one more axis than its slot in the program says. This last axis runs over *lanes*, which are
independent evaluations such as datasets or rows, and has length 1 where all lanes share the value. So one plan serves
one dataset or any number of them. Edge cases are XLA's, not NumPy's.
"""
