"""Whole models: the graph of stages, the rewrites on it, and its partition into kernels."""
