"""The exponentials of a running softmax, by the GPU's own instruction.

A polynomial would take about 15 instructions for each score, and attention's tensor cores would wait for it.
"""

import math
from dataclasses import replace

from .....runtime.dtypes import DType
from ....language.expression import Expression, rewrite
from ....language.softmax_exp import ApproximateExp2, unflushed
from ....loops.program import Body
from ....stages.joint import Decay
from .statements import map_stores


def by_instruction(body: Body) -> Body:
    return map_stores(body, lambda store: replace(store, value=rewrite(store.value, _approximated)))


def _approximated(node: Expression) -> Expression:
    if isinstance(node, Decay) and node.dtype is DType.FLOAT32:
        return ApproximateExp2("exp2", (unflushed(node.operands[0]) * math.log2(math.e),), node.dtype)
    return node
