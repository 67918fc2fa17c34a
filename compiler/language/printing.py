"""Expressions as text, in Python's notation."""

from collections import Counter

from .expression import Constant, Expression, Index, Load, NonNegative, Operation, nodes
from .linear import Linear
from .lookups import Lookup
from .ordered.nodes import Ordered

ATOM, UNARY, COMPARISON = 100, 8, 1
INFIX = {
    "less": ("<", COMPARISON),
    "less_equal": ("<=", COMPARISON),
    "equal": ("==", COMPARISON),
    "not_equal": ("!=", COMPARISON),
    "or": ("|", 2),
    "xor": ("^", 3),
    "and": ("&", 4),
    "shift_left": ("<<", 5),
    "shift_right": (">>", 5),
    "add": ("+", 6),
    "subtract": ("-", 6),
    "multiply": ("*", 7),
    "divide": ("/", 7),
    "floordiv": ("//", 7),
    "floormod": ("%", 7),
}
PREFIX = {"negative": "-", "not": "~"}
# A shared operand longer than this is given a name, or the text could grow exponentially.
_LONGEST_REPEAT = 60


def condition_text(form: Linear) -> str:
    """`form >= 0`, the way a person would write it."""
    variable_part = form - form.constant
    if next(iter(form.terms.values()), 1) < 0:
        return f"{-variable_part} < {form.constant + 1}"
    return f"{variable_part} >= {-form.constant}"


def requirement_text(form: Linear) -> str:
    """`form >= 0`, with no minus sign: `m <= n`, `n <= 512` or `n >= 1`."""
    above = form.part(lambda atom: form.terms[atom] > 0)
    below = above - form
    if not below.terms:
        return f"{above} >= {below}"
    return f"{below + form.constant} <= {above + form.constant}"


def expression_text(root: Expression) -> str:
    order = nodes(root)
    uses = Counter(id(operand) for node in order for operand in node.operands)
    texts: dict[int, tuple[str, int]] = {}
    named: list[str] = []
    for node in order:
        text, precedence = _node_text(node, [texts[id(operand)] for operand in node.operands])
        if uses[id(node)] > 1 and len(text) > _LONGEST_REPEAT:
            named.append(f"t{len(named)} = {text}")
            text, precedence = f"t{len(named) - 1}", ATOM
        texts[id(node)] = text, precedence
    return texts[id(root)][0] + (f" where {'; '.join(named)}" if named else "")


def _node_text(node: Expression, operands: list[tuple[str, int]]) -> tuple[str, int]:
    def bound(position: int, precedence: int) -> str:
        text, own = operands[position]
        return text if own >= precedence else f"({text})"

    plain = [text for text, _ in operands]
    match node:
        case Constant():
            text = str(node.dtype.numpy.type(node.value)) if not node.weak else str(node.value)
            return text, UNARY if text.startswith("-") else ATOM
        case Index():
            text = repr(node.form)
            return text, ATOM if text.isidentifier() or text.isdigit() else INFIX["add"][1]
        case NonNegative():
            return condition_text(node.form), COMPARISON
        case Load():
            return f"{node.tensor.name}[{', '.join(plain) or '()'}]", ATOM
        case Lookup():
            return f"{node.literals.name}[{', '.join(plain)}]", ATOM
        case Operation(name=name) if name in INFIX:
            symbol, precedence = INFIX[name]
            left = bound(0, precedence + (precedence == COMPARISON))
            return f"{left} {symbol} {bound(1, precedence + 1)}", precedence
        case Operation(name=name) if name in PREFIX:
            return PREFIX[name] + bound(0, UNARY), UNARY
        case Operation(name="cast"):
            return f"{node.dtype}({plain[0]})", ATOM
        case Operation(name="reinterpret"):
            return f'reinterpret({plain[0]}, "{node.dtype}")', ATOM
        case Operation(name=name) if not isinstance(node, Ordered):
            return f"{'if_then_else' if name == 'select' else name}({', '.join(plain)})", ATOM
    return node.text(plain), ATOM
