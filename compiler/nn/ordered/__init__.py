"""Operators that have an ordered loop: scans, scatters, sorts and recurrent layers."""
