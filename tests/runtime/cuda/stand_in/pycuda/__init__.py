"""A test double for pycuda. It is not a GPU: see driver.py."""
