"""Who reads whom. An inlined stage is seen through: its loads count as those of the stages that read it."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from .. import limits
from ..language.expression import Index, NonNegative, nodes
from ..language.linear import Linear, Variable
from ..language.tensor import Tensor
from ..stages.stage import Stages


@dataclass(frozen=True)
class Use:
    """A stored stage reads a tensor at these indices, which are over the reader's own axes."""

    reader: Tensor
    #: None stands for an index that is not a linear form, such as one that depends on data, or for one
    #: that inlining has made too large.
    forms: tuple[Linear | None, ...]

    @property
    def is_linear(self) -> bool:
        return None not in self.forms


class Uses:
    """The uses of each tensor. Add the stages consumers first, each with its present definition."""

    def __init__(self) -> None:
        self._readers: dict[Tensor, dict[Tensor, None]] = defaultdict(dict)
        self._uses: dict[Tensor, dict[Use, None]] = defaultdict(dict)
        # Indices are worked out on demand, as the check after each scheduling step needs only the readers.
        self._pending: deque[tuple[Tensor, Tensor, bool]] = deque()

    @staticmethod
    def among(stages: Stages) -> "Uses":
        """The uses in a whole schedule."""
        uses = Uses()
        for tensor, stage in reversed(list(stages.items())):
            uses._add(tensor, stage.op, stage.location == "inlined")
        return uses

    def add_stored(self, tensor: Tensor, definition: Tensor) -> None:
        self._add(tensor, definition, inlined=False)

    def add_inlined(self, tensor: Tensor, definition: Tensor) -> None:
        self._add(tensor, definition, inlined=True)

    def readers(self, tensor: Tensor) -> list[Tensor]:
        """The stored stages whose loops load the tensor."""
        return list(self._readers[tensor])

    def of(self, tensor: Tensor) -> list[Use]:
        """Each distinct read of the tensor, with its indices."""
        while self._pending:
            self._resolve(*self._pending.popleft())
        return list(self._uses[tensor])

    def _add(self, tensor: Tensor, definition: Tensor, inlined: bool) -> None:
        readers = self._readers[tensor] if inlined else {tensor: None}
        for source in definition.sources:
            self._readers[source].update(readers)
        self._pending.append((tensor, definition, inlined))

    def _resolve(self, tensor: Tensor, definition: Tensor, inlined: bool) -> None:
        if not inlined:
            for load in definition.loads:
                self._uses[load.tensor][Use(tensor, load.forms)] = None
            return
        for use in self._uses[tensor]:
            values = _axis_values(definition, use)
            for load in definition.loads:
                forms = tuple(form and _composed(form, values) for form in load.forms)
                self._uses[load.tensor][Use(use.reader, forms)] = None


def indices_allow_inlining(definition: Tensor, uses: Sequence[Use]) -> bool:
    """Whether a stage is read at linear indices, and its own stay within the limits once it is inlined.

    Each reshape in a chain of views multiplies the `//` and `%` in an index, so a long chain must be cut.
    """
    if not all(use.is_linear for use in uses):
        return False
    forms = [node.form for node in nodes(*definition.expressions) if isinstance(node, Index | NonNegative)]
    return all(
        _composed(form, values) is not None
        for values in (_axis_values(definition, use) for use in uses)
        for form in forms
    )


def _axis_values(definition: Tensor, use: Use) -> dict[Variable, Linear]:
    return {axis: form for axis, form in zip(definition.axes, use.forms, strict=True) if form is not None}


def _composed(form: Linear, values: dict[Variable, Linear]) -> Linear | None:
    try:
        return form.substitute(values)
    except limits.LimitError:
        return None
