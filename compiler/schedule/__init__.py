"""Schedules: the primitives that change a workload's stages, and the trace that replays them."""
