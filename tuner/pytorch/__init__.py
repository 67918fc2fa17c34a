"""The back end of `torch.compile(module, backend="kernelfarm")`."""
