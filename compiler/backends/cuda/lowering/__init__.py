"""From a schedule to a program of launches.

Every thread of a block runs every loop the same number of times, so all of them reach each barrier. A thread
beyond the extent of a bound loop repeats the last iteration, with its stores to memory predicated off.
"""
