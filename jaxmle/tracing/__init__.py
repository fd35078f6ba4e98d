"""Everything that reads or runs a jaxpr: programs, their analyses, the evaluator and the compile cache."""
