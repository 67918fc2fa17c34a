import math
import random
import statistics

import kernelfarm as kf
import pytest
from kernelfarm.tuner.search import Search
from support.recorded_space import RandomSampling, recorded_spaces

NATIVE = kf.Target.parse("native")
SPACES = recorded_spaces()


def decisions(schedule):
    return frozenset(schedule.trace.decisions.items())


def slowdown(kind, trials):
    runs = [
        space.progress(space.search(seed, kind), trials) for space in SPACES.values() for seed in range(6)
    ]
    return statistics.mean(run[-1] - 1 for run in runs)


@pytest.mark.parametrize("trials", [1, 16, 64])
def test_the_search_beats_random_sampling_on_recorded_timings(trials):
    assert slowdown(Search, trials) < slowdown(RandomSampling, trials) / 2


@pytest.mark.parametrize(("name", "least"), [("matmul", 0.9), ("convolution", 0.85), ("depthwise", 0.4)])
def test_the_estimate_ranks_recorded_kernels_much_as_their_times_do(name, least):
    space, generator = SPACES[name], random.Random(0)
    estimates = [space.at_random(generator).estimate for _ in range(100)]
    pairs = [(math.log(each.cycles), math.log(space.times[each.signature])) for each in estimates]
    assert statistics.correlation(*zip(*pairs, strict=True)) > least


def test_measurements_lead_away_from_a_wrong_estimate():
    def space(s):
        i, j, _ = s.loops("C")
        s.split(i, s.sample_choice(range(1, 17), name="rows"))
        s.split(j, s.sample_choice(range(1, 17), name="columns"))

    search, times = Search(kf.ops.matmul(17, 17, 2), NATIVE, threads=1, space=space), []
    for _ in range(80):
        [schedule] = search.propose(1)
        chosen = schedule.trace.decisions
        times.append(1 + abs(chosen["rows"] - 11) + abs(chosen["columns"] - 5))
        search.observe(schedule.trace, times[-1])
    assert min(times) <= 2


def test_the_model_learns_a_decision_that_the_estimate_cannot_see():
    def space(s):
        for name in ("matters", "first", "second", "third"):
            s.annotate("C", name, s.sample_choice(list("abcdef"), name=name))

    search, slow = Search(kf.ops.matmul(4, 4, 4), NATIVE, threads=1, space=space), []
    for _ in range(60):
        [schedule] = search.propose(1)
        slow.append(schedule.trace.decisions["matters"] != "a")
        search.observe(schedule.trace, 1.0 + 2 * slow[-1])
    # A quarter of the fastest points' neighbours are slow, and the estimate is the same for all.
    assert sum(slow[30:]) <= 2


def test_a_small_space_is_used_up_without_duplicates():
    def space(s):
        s.split(s.loops("C")[0], s.sample_choice([2, 4, 8]))
        s.sample_choice([1, 2], name="unused")

    search = Search(kf.ops.matmul(16, 4, 4), NATIVE, threads=1, space=space)
    assert sorted(s.stage("C").loops[1].extent for s in search.propose(10)) == [2, 4, 8]
    assert search.propose(1) == []


def test_a_prefetch_along_a_loop_of_one_iteration_is_one_candidate_at_any_distance():
    def space(s):
        outer, _ = s.split(s.loops("C")[0], s.sample_choice([8, 4]))
        s.prefetch("A", outer, s.sample_choice([1, 2]))

    proposed = Search(kf.ops.matmul(8, 4, 64), NATIVE, threads=1, space=space).propose(10)
    assert len(proposed) == len({kf.build(each).code for each in proposed}) == 3


def test_the_last_points_of_a_space_are_not_missed():
    def space(s):
        s.split(s.loops("C")[0], s.sample_choice(range(1, 151)))

    search = Search(kf.ops.matmul(400, 1, 1), NATIVE, threads=1, space=space)
    assert len(search.propose(200)) == 150


def test_a_long_run_estimates_fewer_points_for_each_trial():
    def space(s):
        runs.append(s)
        for name in ("first", "second", "third"):
            s.annotate("C", name, s.sample_choice(range(40), name=name))

    runs, search = [], Search(kf.ops.matmul(4, 4, 4), NATIVE, threads=1, space=space)
    proposed, work = [], []
    for count in (200, 800, 200):
        proposed += search.propose(count)
        work.append(len(runs))
        runs.clear()
    assert work[-1] < 0.85 * work[0]
    assert len(set(map(decisions, proposed))) == 1200


def test_a_space_with_no_legal_point_says_why():
    def space(s):
        s.parallel(s.loops("C")[-1])

    with pytest.raises(kf.ScheduleError, match=r"no legal schedule.*reduction"):
        Search(kf.ops.matmul(4, 4, 4), NATIVE, threads=1, space=space).propose(1)


def test_what_was_observed_is_not_proposed_again():
    earlier, later = (Search(kf.ops.matmul(64, 64, 64), NATIVE, threads=1) for _ in range(2))
    known = earlier.propose(8)
    for number, schedule in enumerate(known):
        later.observe(kf.Trace.from_json(schedule.trace.to_json()), None if number == 3 else 1.0 + number)
    assert set(map(decisions, known)).isdisjoint(map(decisions, later.propose(8)))


def test_a_trace_from_before_the_space_was_edited_is_ignored():
    def before(s):
        s.split(s.loops("C")[1], s.sample_choice([2, 4], name="size"))

    def after(s):
        before(s)
        s.unroll(s.loops("C")[2])

    earlier, later = (
        Search(kf.ops.matmul(8, 8, 8), NATIVE, threads=1, space=each) for each in (before, after)
    )
    for schedule in earlier.propose(2):
        later.observe(schedule.trace, 1.0)
    assert len(later.propose(5)) == 2


def test_the_winner_of_a_similar_shape_is_tried_second_at_the_nearest_size():
    def space(s):
        i, _, _ = s.loops("C")
        s.split(i, s.sample_choice([size for size in range(1, 65) if i.extent % size == 0], name="rows"))

    others = Search(kf.ops.matmul(64, 8, 8), NATIVE, threads=1, space=space).propose(7)
    search = Search(kf.ops.matmul(45, 8, 8), NATIVE, threads=1, space=space)
    search.suggest(each.trace for each in others if each.trace.decisions == {"rows": 16})
    assert search.propose(2)[1].trace.decisions == {"rows": 15}


def test_a_seed_fixes_the_order():
    def order(seed):
        return list(
            map(decisions, Search(kf.ops.matmul(48, 48, 48), NATIVE, threads=1, seed=seed).propose(12))
        )

    assert order(1) == order(1) != order(2)
