"""From a partition to one module: its memory, its packed weights and its steps."""
