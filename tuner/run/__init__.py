"""One tuning run: its tasks, their budget, and the trials for each key."""
