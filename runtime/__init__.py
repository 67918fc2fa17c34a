"""What it takes to load, call and time a module. Imports no other part of kernelfarm."""
