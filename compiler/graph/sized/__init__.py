"""What run-time sizes and state add to the passes over a model."""
