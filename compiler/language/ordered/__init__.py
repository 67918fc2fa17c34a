"""Stages that have an ordered loop: scans, recurrences, scatters and sorts."""
