"""The text form of a workload: the Python that defines it, which is read back without being run."""
