"""The trusted side of a device. It holds the credentials, and never runs uploaded code."""
