"""From a schedule to the loop program."""
