"""What the commands need for whole models."""
