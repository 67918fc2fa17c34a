"""How much a loop program reads and writes."""

from collections import Counter

from .program import Allocate, Body, Buffer, For, If, Store


def bytes_accessed(body: Body) -> Counter[Buffer]:
    """The bytes of all loads and stores of each buffer, as if no guard held one back and no register kept
    one.
    """
    total: Counter[Buffer] = Counter()
    for statement in body:
        match statement:
            case Store():
                for access in statement.accesses:
                    total[access.buffer] += access.buffer.dtype.bytes
            case For():
                trips = statement.stop - statement.start
                total.update({each: trips * size for each, size in bytes_accessed(statement.body).items()})
            case If():
                total.update(bytes_accessed(statement.body) | bytes_accessed(statement.otherwise))
            case Allocate():
                total.update(bytes_accessed(statement.body))
    return total
