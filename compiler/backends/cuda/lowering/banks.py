"""Bank conflicts in shared memory, as the simulator counts them and the search's estimate foresees them.

Shared memory has 32 banks of 4-byte words. It serves the lanes of a warp in phases of 128 bytes: all 32 lanes
at once if each takes at most a word, 16 if each takes two, and 8 if each takes four, as with ldmatrix.
Lanes of one phase that want different words of one bank take turns.
"""

import numpy as np
from numpy.typing import NDArray

from .....runtime.cuda.target import WARP

BANKS, WORD = 32, 4
#: The bytes that lie side by side, one word in each bank.
LINE_BYTES = BANKS * WORD

Integers = NDArray[np.int64]


def count_conflicts(accesses: Integers, lanes: Integers, addresses: Integers, size: int) -> int:
    """How many turns some accesses take beyond one for each phase.

    Each entry is one lane's part, of `size` aligned bytes, in the warp-wide access that has that number.
    """
    unit = max(size, WORD)
    # An aligned vector covers a whole group of banks, so it counts as one word of one wider bank.
    width = LINE_BYTES // unit
    phases, words = accesses * WARP + lanes // width, addresses // unit
    span = (int(words.max()) // width + 1) * width
    distinct = np.unique(phases * span + words)
    banks, turns = np.unique(distinct // span * width + distinct % width, return_counts=True)
    starts = np.flatnonzero(np.diff(banks // width, prepend=-1))
    return int((np.maximum.reduceat(turns, starts) - 1).sum())
