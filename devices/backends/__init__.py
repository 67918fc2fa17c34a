"""How a worker reaches each kind of hardware."""
