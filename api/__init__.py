"""A distributed build-and-measure farm for tensor kernels."""
