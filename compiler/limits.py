"""Sizes past which the compiler refuses at once. All lie well above real use."""

from ..runtime.errors import DefinitionError

RANK = 16
EXTENT = 2**31 - 1
TENSOR_BYTES = 2**40
STAGES = 2_000
EXPRESSION_DEPTH = 2_000
EXPRESSION_NODES = 20_000
TABLE_ELEMENTS = 4_096
INDEX_TERMS = 500
INDEX_NESTING = 32
INDEX_MAGNITUDE = 2**62
LOOP_NESTING = 100
# LLVM's time grows with the square of the length of straight-line code.
UNROLLED_OPERATIONS = 20_000
UNROLLED_VECTORS = 16
REDUCTION_LANES = 256
TRACE_STEPS = 20_000
OPTIONS = 100_000
JSON_BYTES = 16 * 2**20
TEXT_BYTES = 2 * 2**20
TEXT_NESTING = 150
TEXT_STEPS = 1_000_000


class LimitError(DefinitionError):
    """An expression outgrew a limit. Where a schedule made it grow, this is reported as a ScheduleError."""
