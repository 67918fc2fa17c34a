"""Devices without Python: a small C program runs their kernels, over SSH or under an emulator."""
