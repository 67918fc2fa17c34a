"""The element operations that take more than one LLVM instruction.

Kernels evaluate both sides of a select and hoist instructions out of loops, so everything here is pure, and
defined for every bit pattern. Nothing depends on the number of lanes, or lets LLVM choose how to round.
"""
