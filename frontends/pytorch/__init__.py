"""The PyTorch importer: from a graph of ATen operators to stages. It needs the extra `kernelfarm[torch]`."""
