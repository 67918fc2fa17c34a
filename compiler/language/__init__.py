"""Tensor expressions: what a workload computes, with nothing said about how."""
