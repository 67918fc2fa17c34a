"""The state of a schedule, as immutable data: stages, their loops and their layouts."""
