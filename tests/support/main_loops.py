"""Reading the main loop of a product out of its PTX."""

import re
from collections import Counter


def main_loop(ptx):
    """How often each opcode stands in the loop that has the mma or dp4a instructions, on any of its paths."""
    (entry,) = (each for each in ptx.split(".entry") if re.search(r"\b(mma|dp4a)\.", each))
    statements = re.findall(
        r"^(\$\w+):|^\s+(@!?%\w+ )?([a-z][\w.]*)([^;]*);", re.sub("//.*", "", entry), re.M
    )
    labels = {label: place for place, (label, *_) in enumerate(statements) if label}

    def after(place):
        _, guard, opcode, operands = statements[place]
        jumps = [labels[operands.strip()]] if opcode.startswith("bra") else []
        return jumps + [place + 1] * bool(guard or not (jumps or opcode == "ret"))

    edges = [(place, other) for place in range(len(statements)) for other in after(place)]
    start = next(place for place, each in enumerate(statements) if each[2].startswith(("mma.", "dp4a.")))
    inside = _reached(start, edges) & _reached(start, [edge[::-1] for edge in edges])
    assert inside, "the products are in no loop"
    return Counter(opcode for place in inside if (opcode := statements[place][2]))


def _reached(start, edges):
    neighbours, found, pending = {}, set(), [start]
    for place, other in edges:
        neighbours.setdefault(place, set()).add(other)
    while pending:
        new = neighbours.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def count(opcodes, prefix):
    return sum(number for opcode, number in opcodes.items() if opcode.startswith(prefix))
