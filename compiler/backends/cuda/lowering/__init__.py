"""From a schedule to a program of launches.

Every thread of a block runs every loop the same number of times, so all of them reach each barrier. A thread
beyond the extent of a bound loop repeats the last iteration, and only its stores to memory are held back.
"""
