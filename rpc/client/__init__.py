"""The client's side of a lease."""
