"""One folder for each kind of target. backend.py says what a back end provides, and registry.py finds it."""
