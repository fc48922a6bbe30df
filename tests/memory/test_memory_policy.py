"""The guard's decisions, on simulated loaders and without processes."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_memsafe.base.limits import Budget, Limit
from fastai_memsafe.base.sizes import GB, MB
from fastai_memsafe.memory.measure.processes import Reading
from fastai_memsafe.memory.policy import (
    Bounds,
    Cost,
    Timing,
    alarm_level,
    before_pass,
    for_speed,
    under_pressure,
    worth_a_trial,
)

LIMIT = Limit(10 * GB, "given")
ROOMY = Budget(Limit(1000 * GB, "machine"))
thorough = settings(max_examples=300, deadline=None, derandomize=True)


def simulate(workers, load, computing, step, cores):
    "The timing of a pass in which the share `computing` of a batch's `load` seconds needs a core."
    period = max(step, load / workers, load * computing / cores) if workers else load + step
    return Timing(1000, workers, load, load * computing, step, period - step)


def choose(workers, cost, main=GB, budget=ROOMY, timing=None, bounds=None, restartable=True):
    return before_pass(workers, bounds or Bounds(0, 64), timing, cost, main, budget, 64, restartable)


@given(
    start=st.integers(0, 32),
    load=st.floats(0.001, 0.5),
    computing=st.sampled_from([0.05, 0.5, 1]),
    step=st.floats(0.005, 0.1),
    cores=st.sampled_from([2, 4, 16]),
)
@thorough
def test_the_count_settles_near_the_best_in_one_step(start, load, computing, step, cores):
    def seconds(workers):
        timing = simulate(workers, load, computing, step, cores)
        return timing.step + timing.wait

    bounds, counts = Bounds(0, 32), [start]
    for _ in range(5):
        counts.append(for_speed(counts[-1], bounds, simulate(counts[-1], load, computing, step, cores), cores).workers)
    best = min(map(seconds, range(33)))
    fewest = min(workers for workers in range(33) if seconds(workers) <= 1.1 * best)
    assert len(set(counts[1:])) == 1
    assert seconds(counts[-1]) <= 1.1 * best
    assert counts[-1] <= max(fewest + 1, 1.25 * fewest)


def test_a_count_that_was_too_few_is_not_tried_again():
    idle = simulate(4, load=0.01, computing=1, step=0.02, cores=8)
    assert for_speed(4, Bounds(0, 8), idle, 8).workers == 1
    assert for_speed(4, Bounds(0, 8, too_few=2), idle, 8).workers == 3


def test_waiting_beside_idle_workers_gets_no_more():
    assert for_speed(4, Bounds(0, 8), Timing(100, 4, load=0.03, load_cpu=0.03, step=0.01, wait=0.01), 8).workers == 4


def test_a_model_that_queued_for_a_core_is_not_taken_for_slow():
    timing = Timing(100, 16, load=0.05, load_cpu=0.05, step=0.08, wait=0)
    assert for_speed(16, Bounds(0, 16), timing, 4).workers == 1
    assert for_speed(16, Bounds(0, 16), timing._replace(crowded=0.06), 4).workers == 3


def test_workers_that_cover_a_slow_batch_are_kept():
    steady = Timing(90, 8, load=0.034, load_cpu=0.001, step=0.04, wait=0, slowest=0.04)
    assert for_speed(8, Bounds(0, 8), steady, 2).workers == 1
    assert for_speed(8, Bounds(0, 8), steady._replace(slowest=0.5), 2).workers == 7


def counts_over_epochs(timing_of, workers, bounds, cost, main=GB, budget=ROOMY):
    counts, timing = [], None
    for _ in range(6):
        decision = choose(workers, cost, main, budget, timing, bounds)
        bounds.record(decision, workers, timing)
        counts.append(workers := decision.workers)
        timing = timing_of(workers)
    return counts


def test_a_change_that_made_the_epoch_slower_is_undone_for_good():
    def bursty(workers):
        return Timing(90, workers, load=0.02, load_cpu=0.001, step=0.04, wait=0.003 * (workers < 8))

    def crowded(workers):
        return Timing(90, workers, load=0.04 * workers, load_cpu=0.001, step=0.01, wait=0.02 * workers)

    assert counts_over_epochs(bursty, 8, Bounds(0, 8), Cost()) == [8, 1, 8, 8, 8, 8]
    assert counts_over_epochs(crowded, 1, Bounds(0, 8), Cost()) == [1, 4, 1, 1, 1, 1]


@pytest.mark.parametrize("load, expected", [(0.04, 4), (0.001, 1)])
def test_just_under_the_limit_the_workers_come_back_if_they_are_needed(load, expected):
    timing_of = partial(simulate, load=load, computing=0.05, step=0.01, cores=64)
    bounds = Bounds(0, 4, may_close=True)
    counts = counts_over_epochs(timing_of, 4, bounds, Cost(100 * MB), 9 * GB, Budget(LIMIT))
    assert counts == [1] + 5 * [expected]
    assert 9 * GB + expected * 100 * MB < alarm_level(expected, bounds, LIMIT) < LIMIT.size


def test_a_few_batches_change_nothing():
    assert for_speed(8, Bounds(0, 8), Timing(3, 8, load=0.001, load_cpu=0.001, step=1, wait=0), 8).workers == 8


@given(workers=st.integers(0, 64), mem=st.integers(MB, 4 * GB), main=st.integers(MB, 9 * GB), starved=st.booleans())
@thorough
def test_the_chosen_workers_fit(workers, mem, main, starved):
    timing = simulate(workers, load=1, computing=1, step=0.01, cores=64) if starved else None
    decision = choose(workers, Cost(mem), main, Budget(LIMIT), timing, restartable=False)
    assert main + decision.workers * mem <= 0.9 * LIMIT.size
    assert decision.workers == workers or decision.reason


def test_a_small_shared_memory_bounds_the_workers_and_is_named():
    decision = choose(8, Cost(batch=8 * MB), budget=ROOMY._replace(shm_free=64 * MB))
    assert decision.workers == 2 and "/dev/shm has 64.0 MB free" in decision.reason
    assert choose(8, Cost(batch=40 * MB), budget=ROOMY._replace(shm_free=64 * MB)).workers == 0


def test_a_trial_is_skipped_only_with_ample_room_and_a_way_back():
    assert not worth_a_trial(8, GB, ROOMY, restartable=True)
    assert worth_a_trial(8, GB, ROOMY, restartable=False)
    assert worth_a_trial(8, GB, Budget(LIMIT), restartable=True)
    assert worth_a_trial(8, GB, ROOMY._replace(shm_free=64 * MB), restartable=True)


def test_a_last_worker_is_kept_only_if_it_can_be_shed_later():
    counts = [choose(4, Cost(20 * GB), budget=Budget(LIMIT), restartable=can).workers for can in (True, False)]
    assert counts == [1, 0]


def test_a_limit_that_wavers_does_not_undo_a_step_up():
    starved = simulate(2, load=1, computing=1, step=0.01, cores=64)
    more = choose(2, Cost(GB), budget=Budget(LIMIT), timing=starved).workers
    assert more > 2
    assert choose(more, Cost(GB), budget=Budget(LIMIT._replace(size=9 * GB))).workers == more


def test_the_users_bounds_come_first():
    assert choose(0, Cost(), bounds=Bounds(2, 4))[:2] == (2, "`min_workers` asks for that")
    assert choose(9, Cost(), bounds=Bounds(2, 4))[:2] == (4, "`max_workers` asks for that")
    assert choose(4, Cost(20 * GB), budget=Budget(LIMIT), bounds=Bounds(2, 4)).workers == 2


@pytest.mark.parametrize(
    "workers, peak, freed, delivered, expected",
    [
        (8, Reading(5 * GB, 4 * GB, copied=4 * GB), 3 * GB, 5, 8),  # garbage
        (8, Reading(GB, 8 * GB), 0, 500, 8),  # a slow leak in the workers
        (8, Reading(GB, 8 * GB), 0, 5, 6),  # large workers
        (8, Reading(GB, 8 * GB, copied=7 * GB), 0, 500, 6),
        (8, Reading(GB, 8 * GB, queued=7 * GB), 0, 500, 6),
        (8, Reading(GB, 64 * GB, copied=64 * GB), 0, 5, 1),
        (1, Reading(GB, 8 * GB, copied=8 * GB), 0, 500, 0),
        (8, Reading(9 * GB, GB // 10), 0, 500, 0),
    ],
)
def test_an_alarm_gets_the_cure_for_its_cause(workers, peak, freed, delivered, expected):
    decision = under_pressure(workers, Bounds(0, 8), peak, freed, delivered, False, LIMIT)
    assert (decision.workers, decision.hopeless) == (expected, False)


@given(workers=st.integers(0, 32), fewest=st.integers(0, 2), main=st.floats(0, 1), copied=st.floats(0, 1))
@thorough
def test_alarms_without_progress_come_to_an_end(workers, fewest, main, copied):
    bounds, used = Bounds(min(fewest, workers), 32), 0.96 * LIMIT.size
    peak = Reading(int(main * used), int((1 - main) * used), copied=int(copied * (1 - main) * used))
    decision = under_pressure(workers, bounds, peak, freed=peak.main, delivered=0, repeated=True, limit=LIMIT)
    assert decision.hopeless or bounds.fewest <= decision.workers < workers


def test_the_limit_is_given_up_only_if_freeing_does_not_help():
    peak = Reading(int(9.6 * GB))
    assert not under_pressure(0, Bounds(0, 0), peak, GB, 10, False, LIMIT).hopeless
    assert under_pressure(0, Bounds(0, 0), peak, MB, 10, False, LIMIT).hopeless
