"""The built-in search spaces and their estimates, a folder for each kind of target."""
