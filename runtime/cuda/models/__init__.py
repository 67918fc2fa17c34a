"""Running a whole model on a GPU: its launches, their graphs, and its steps on the CPU."""
