"""The confined process that checks and times uploaded kernels."""
