"""This machine's main memory. An agent asks before it starts its workers, so this imports nothing heavy."""

import os

HOST_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
