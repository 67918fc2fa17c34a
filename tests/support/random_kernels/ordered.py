"""Random workloads with scans, recurrences, scatters and sorts among their stages. They are exact too."""

import math

import kernelfarm as kf
from kernelfarm.compiler.language.sizes import capacity
from kernelfarm.runtime.dtypes import DType

from .sizes import SizedGraph
from .workloads import Graph, Term, _extent, _is_exact

_COMBINATIONS = ["sum", "sum", "sum", "prod", "min", "max"]
_INDEX_DTYPES = ["int32", "int32", "int64", "int8", "uint8", "uint32", "uint64"]


def random_ordered_workload(random):
    while True:
        workload = _OrderedGraph(random).workload()
        if any(tensor.is_ordered for tensor in workload.tensors):
            return workload


def random_sized_ordered_workload(random):
    while True:
        try:
            workload = _SizedOrderedGraph(random).workload()
        except kf.DefinitionError:  # It reads outside a tensor at the usual sizes.
            continue
        if workload.sizes and any(tensor.is_ordered for tensor in workload.tensors):
            return workload


class _OrderedGraph(Graph):
    def new_stage(self, source):
        kinds = [self.scan, self.scatter, self.sort, self.recurrence]
        if not source.shape or self.random.random() < 0.4:
            return super().new_stage(source)
        return self.random.choice(kinds)(source)

    def define(self, shape, element):
        """`element` gives a Term."""
        terms = []
        stage = kf.compute(
            shape, lambda *index: terms.append(element(*index)) or terms[0].value, f"S{len(self.bounds)}"
        )
        self.bounds[stage] = terms[0].bound
        return stage

    def term(self, source, place, axes):
        term = self.read(source, place)
        return (
            self.combined(term, self.operand(axes, source, place), axes)
            if self.random.random() < 0.4
            else term
        )

    def combinable(self, term, kind, count):
        """A term of which `count` can be combined exactly, with a bound on the result."""
        total = Term(term.value, term.bound * (count if kind == "sum" else 1))
        if kind == "prod" or not _is_exact(total) or (term.value.dtype is DType.BOOL and kind == "sum"):
            return Term(kf.cast(term.value, "int32") | int(kind == "prod"), 0)
        return total

    def scan(self, source):
        random, axis = self.random, self.random.randrange(len(source.shape))
        kind, reverse, exclusive = random.choice(_COMBINATIONS), random.random() < 0.4, random.random() < 0.4

        def element(*index):
            term = self.combinable(self.term(source, index, index), kind, source.capacity[axis])
            # The identity of a minimum is infinite, and so would spoil later sums.
            leaves_out = exclusive and (kind in ("sum", "prod") or not term.value.dtype.is_float)
            return Term(
                kf.scan(term.value, index[axis], combine=kind, reverse=reverse, exclusive=leaves_out),
                term.bound,
            )

        return self.define(source.shape, element)

    def scatter(self, source):
        random, kind = self.random, self.random.choice([None, None, *_COMBINATIONS])
        walked = random.sample(range(len(source.shape)), random.randint(1, min(2, len(source.shape))))
        kept = [number for number in range(len(source.shape)) if number not in walked]
        # Each dimension of the result is one of the source's, or None where it is scattered.
        layout = kept + [None] * random.choice([1, 1, 1, 2] if len(kept) < 3 else [1])
        random.shuffle(layout)
        room = 1200 // math.prod(source.capacity[number] for number in kept)
        extents = iter([each if capacity(each) <= room else 1 for each in self.extents(layout.count(None))])
        shape = [next(extents) if number is None else source.shape[number] for number in layout]

        def element(*index):
            over = {number: kf.reduce_axis(source.shape[number], f"u{number}") for number in walked}
            own = {number: axis for number, axis in zip(layout, index, strict=True) if number is not None}
            place, axes = (
                [(over | own)[number] for number in range(len(source.shape))],
                [*over.values(), *own.values()],
            )
            count = math.prod(source.capacity[number] for number in walked) + 1
            term = self.term(source, place, axes)
            init = self.converted(self.operand(index, source, [0 * index[0]] * len(place)), term.value.dtype)
            bound = max(term.bound, init.bound)
            term, init = (self.combinable(Term(each.value, bound), kind, count) for each in (term, init))
            at = [self.destination(axes) if number is None else own[number] for number in layout]
            return Term(
                kf.scatter(term.value, list(over.values()), at=at, init=init.value, combine=kind), term.bound
            )

        return self.define(shape, element)

    def destination(self, axes):
        """An index that often repeats, and often lies outside."""
        random = self.random
        if random.random() < 0.15:
            return random.choice([axes[0] // 2, axes[0] - 1, 1])
        chosen = [axes[0], *(axis for axis in axes[1:] if random.random() < 0.3)]
        table = self.new_input(list(map(_extent, chosen)))
        return kf.cast(kf.cast(self.read(table, chosen).value, "int32"), random.choice(_INDEX_DTYPES))

    def sort(self, source):
        random, axis = self.random, self.random.randrange(len(source.shape))
        length = source.shape[axis] * random.choice([1, 1, 3])
        ranks = random.choice([*(each for each in (1, 2, 3, 5, 9) if each <= capacity(length)), length])
        start, descending = random.choice([0, 0, 0, -2, 3]), random.random() < 0.5

        def element(*index):
            k = kf.reduce_axis((start, start + length))
            place = [*index[:axis], (k - start) % source.shape[axis], *index[axis + 1 :]]
            term = self.term(source, place, [*index[:axis], k, *index[axis + 1 :]])
            return Term(kf.argsort(term.value, k, rank=index[axis], descending=descending), 0)

        return self.define([*source.shape[:axis], ranks, *source.shape[axis + 1 :]], element)

    def recurrence(self, source):
        """Each step is a few stages over the source's shape. A remainder keeps the state small."""
        random, shape = self.random, source.shape
        dtype = random.choice([DType.INT32, DType.FLOAT32, DType.INT8, DType.FLOAT64])

        def outside(index):
            return kf.cast(self.term(source, index, index).value, "int32") % 7

        step = [
            kf.compute(
                shape, lambda *index: kf.previous(kf.cast(outside(index), dtype)), f"P{len(self.bounds)}"
            )
        ]

        def inside(index):
            place = list(index)
            if len(shape) > 1 and random.random() < 0.3:
                place[-1] = (place[-1] + 1) % shape[-1]
            return kf.cast(random.choice([step[-1], step[-1], step[0]])[tuple(place)], "int32")

        def mixed(*index):
            choice = random.random() if len(shape) > 1 else 1
            if choice < 0.5:
                k, weights = kf.reduce_axis(shape[-1]), self.new_input([shape[-1]] * 2)
                weight = kf.cast(self.read(weights, [index[-1], k]).value, "int32")
                return kf.sum(kf.cast(step[-1][*index[:-1], k], "int32") * weight, k, init=outside(index))
            value = inside(index) * 3 + outside(index)
            return kf.scan(value, index[-1]) if choice < 0.65 else value

        for _ in range(random.randint(0, 2)):
            step.append(kf.compute(shape, mixed, f"M{len(self.bounds)}_{len(step)}"))
        reverse = random.random() < 0.4

        def element(*index):
            state = (inside(index) + kf.cast(step[-1][index], "int32") + outside(index)) % 11
            return Term(kf.recur(kf.cast(state, dtype), index[0], reverse=reverse), 11)

        return self.define(shape, element)


class _SizedOrderedGraph(_OrderedGraph, SizedGraph):
    pass
