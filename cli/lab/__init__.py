"""The commands that run, watch and steer a lab."""
