"""Other definitions of a model's kernel, with the same parameters and the same result up to rounding."""
