"""The builders and devices that a run uses."""
