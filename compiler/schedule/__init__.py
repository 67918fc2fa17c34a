"""Schedules: how a workload is computed, as data on its stages, with a replayable trace on top."""
