"""Compiling for NVIDIA GPUs. It extends loops/ and llvm/; docs/cuda.md has the model."""
