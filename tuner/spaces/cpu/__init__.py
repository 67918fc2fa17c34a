"""The search space for processors, and the estimate that ranks it."""
