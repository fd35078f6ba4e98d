"""Read and run the programs that JAX traces from a function.

A *jaxpr* is JAX's record of the operations that a function performs, and `program.Program` is its flat form here. Some
modules prove facts about a program, such as that its rows do not interact. Others rewrite it, or run it in NumPy or
with XLA, which is JAX's compiler.
"""
