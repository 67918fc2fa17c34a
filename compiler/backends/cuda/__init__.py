"""Compiling for NVIDIA GPUs. It extends lowering/ and codegen/; docs/cuda.md has the model."""
