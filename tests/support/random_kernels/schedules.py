"""Random schedules: any primitive after any other, with arguments that are often, but not always, legal."""

import itertools
from collections import Counter

import kernelfarm as kf
from kernelfarm.compiler.intrinsics import factors_of
from kernelfarm.compiler.language.ordered.nodes import Scan, Sort

_FACTORS = [1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 8, 16, 24, 100]
_WEIGHTS = {
    "split": 14,
    "fuse": 6,
    "reorder": 8,
    "tile": 2,
    "parallel": 4,
    "unroll": 5,
    "vectorize": 9,
    "tensorize": 8,
    "accumulate_at": 4,
    "prefetch": 1,
    "stream": 1,
    "annotate": 1,
    "compute_at": 12,
    "compute_inline": 3,
    "compute_root": 1,
    "cache_read": 5,
    "cache_write": 3,
    "reindex": 2,
    "rebias": 6,
    "rfactor": 5,
    "set_layout": 3,
    "pad_storage": 2,
    "sample_choice": 1,
    "sample_tile_sizes": 1,
    "sample_compute_location": 6,
}
# These are drawn only for a workload that has an ordered stage.
_ORDERED_WEIGHTS = {"scan_in_blocks": 4, "count_ranks": 2}
PRIMITIVES, ORDERED_PRIMITIVES = frozenset(_WEIGHTS), frozenset(_ORDERED_WEIGHTS)


def random_schedule(workload, random, start=lambda schedule: None):
    """A schedule, and counts of the steps that were tried and of those that were accepted."""
    steps = _Steps(kf.Schedule(workload, seed=random.getrandbits(32)), random)
    start(steps.schedule)
    tried, accepted = Counter(), Counter()
    weights = _WEIGHTS | (_ORDERED_WEIGHTS if any(each.is_ordered for each in workload.tensors) else {})
    for name in random.choices(list(weights), list(weights.values()), k=random.randint(2, 24)):
        try:
            getattr(steps, name)()
        except _Inapplicable:
            continue
        except kf.ScheduleError:
            pass
        else:
            accepted[name] += 1
        tried[name] += 1
    return steps.schedule, tried, accepted


class _Inapplicable(Exception):
    """The schedule has nothing that could even be passed to the primitive."""


class _Steps:
    def __init__(self, schedule, random):
        self.schedule, self.random = schedule, random
        self.latest = None

    def pick(self, options, plausible=lambda option: True):
        """Mostly a plausible option, so that steps are accepted; sometimes any, to try the refusals."""
        options = list(options)
        if self.random.random() < 0.9:
            options = list(filter(plausible, options))
        if not options:
            raise _Inapplicable
        return self.random.choice(options)

    def stage(self, plausible=lambda stage: True):
        """Often the stage of the step before, since faults hide where several steps meet."""
        computed = [stage for stage in self.schedule.stages if stage.kind == "compute"]
        again = [stage for stage in computed if stage.tensor is self.latest and plausible(stage)]
        if not again or self.random.random() < 0.5:
            again = computed
        chosen = self.pick(again, lambda stage: stage.location != "inlined" and plausible(stage))
        self.latest = chosen.tensor
        return chosen

    def intermediate(self):
        return self.stage(lambda stage: stage.tensor not in self.schedule.workload.outputs)

    def loop(self, plausible=lambda loop: True):
        return self.pick(self.stage(lambda stage: any(map(plausible, stage.loops))).loops, plausible)

    def readers(self, tensor):
        return [stage for stage in self.schedule.stages if tensor in stage.op.sources]

    def wider(self, tensor):
        return self.random.choice([None, None, None, "float64" if tensor.dtype.is_float else "int32"])

    def split(self):
        self.schedule.split(self.loop(lambda loop: loop.extent > 1), self.random.choice(_FACTORS))

    def fuse(self):
        pairs = itertools.pairwise(self.stage().loops)
        self.schedule.fuse(*self.pick(pairs, lambda pair: pair[0].is_reduction == pair[1].is_reduction))

    def reorder(self):
        loops = self.stage(lambda stage: len(stage.loops) > 1).loops
        self.schedule.reorder(*self.random.sample(loops, self.random.randint(min(2, len(loops)), len(loops))))

    def tile(self):
        pair = self.pick(itertools.combinations(self.stage().loops, 2))
        self.schedule.tile(*pair, *self.random.choices(_FACTORS, k=2))

    def parallel(self):
        self.schedule.parallel(self.loop(lambda loop: not loop.is_reduction))

    def unroll(self):
        self.schedule.unroll(self.loop(lambda loop: loop.extent <= 8))

    def vectorize(self):
        loops = self.stage().loops
        self.schedule.vectorize(self.pick(loops, lambda loop: loop is loops[-1]))

    def tensorize(self):
        stage = self.stage(lambda stage: stage.op.reduction and factors_of(stage.op.body))
        _, group = self.schedule.split(
            self.pick(stage.loops, lambda loop: loop.is_reduction), self.random.choice([2, 4])
        )
        loops = self.schedule.loops(stage)
        lanes = self.pick(loops, lambda loop: not loop.is_reduction)
        self.schedule.reorder(*(loop for loop in loops if loop not in (group, lanes)), group, lanes)
        self.schedule.tensorize(group)
        self.schedule.vectorize(lanes)

    def accumulate_at(self):
        self.schedule.accumulate_at(self.pick(self.stage(lambda stage: stage.op.reduction).loops))

    def prefetch(self):
        stage = self.stage()
        tensor = self.pick([*stage.op.sources, stage.tensor])
        self.schedule.prefetch(tensor, self.pick(stage.loops), self.random.randint(0, 9))

    def stream(self):
        stage = self.stage()
        self.schedule.stream(self.pick([*stage.op.sources, stage.tensor]), self.pick(stage.loops))

    def annotate(self):
        stage = self.stage()
        self.schedule.annotate(self.pick([stage, *stage.loops]), "note", self.pick([1, 0.5, 'a "b"', True]))

    def compute_at(self):
        stage = self.intermediate()
        reader = self.pick(self.readers(stage.tensor))
        if self.random.random() < 0.2:
            reader = self.pick([reader, *self.readers(reader.tensor)])
        self.schedule.compute_at(stage, self.pick(reader.loops))

    def compute_inline(self):
        self.schedule.compute_inline(self.intermediate())

    def compute_root(self):
        self.schedule.compute_root(self.pick(self.schedule.stages, lambda stage: stage.location != "root"))

    def cache_read(self):
        source = self.pick(self.stage().op.sources)
        readers = self.readers(source)
        chosen = self.random.sample(readers, self.random.randint(1, len(readers)))
        self.schedule.cache_read(source, chosen, dtype=self.wider(source))

    def cache_write(self):
        self.schedule.cache_write(self.stage())

    def reindex(self):
        reader = self.stage()
        source = self.pick(reader.op.sources)
        self.schedule.reindex(source, reader, dtype=self.wider(source))

    def rebias(self):
        reader = self.stage(lambda stage: stage.op.reduction and factors_of(stage.op.body))
        self.schedule.rebias(self.pick(reader.op.sources, lambda source: source.dtype.bits == 8), reader)

    def rfactor(self):
        self.schedule.rfactor(self.loop(lambda loop: loop.is_reduction))

    def scan_in_blocks(self):
        stage = self.stage(lambda stage: isinstance(stage.op.body, Scan))
        self.schedule.scan_in_blocks(stage, self.random.choice(_FACTORS[1:9]))

    def count_ranks(self):
        self.schedule.count_ranks(self.stage(lambda stage: isinstance(stage.op.body, Sort)))

    def set_layout(self):
        stage, random = self.intermediate(), self.random
        rank = len(stage.tensor.shape)
        order = random.sample(range(rank), rank)
        for dimension in random.choices(order, k=random.randint(0, 2)) if order else ():
            place = random.randint(order.index(dimension) + 1, len(order))
            order.insert(place, (dimension, random.choice(_FACTORS)))
        self.schedule.set_layout(stage, order)

    def pad_storage(self):
        stage, random = self.intermediate(), self.random
        dimension = self.pick(range(-1, len(stage.tensor.shape)))
        self.schedule.pad_storage(stage, dimension, multiple=random.randint(1, 8), extra=random.randint(0, 3))

    def sample_choice(self):
        self.schedule.split(self.loop(), self.schedule.sample_choice([2, 3, 6]))

    def sample_tile_sizes(self):
        loop = self.loop()
        for size in reversed(self.schedule.sample_tile_sizes(loop, self.random.randint(2, 3))[1:]):
            loop, _ = self.schedule.split(loop, size)

    def sample_compute_location(self):
        stage = self.intermediate()
        self.schedule.compute_at(stage, self.schedule.sample_compute_location(stage))
