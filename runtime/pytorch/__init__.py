"""Calling modules from PyTorch. Only `tensors` may be imported where PyTorch is absent."""
