"""The streams of changes: of the whole lab to whoever watches it, and of its devices to each tune."""
