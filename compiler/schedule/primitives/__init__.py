"""The built-in instruction kinds. To add one, write it here and list it in the Schedule class."""
