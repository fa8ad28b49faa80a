"""Systems other than plain Linux, each by an imitation of what it lacks."""

import itertools

import pytest

from megapick.runtime.devices import load


@pytest.mark.parametrize("tick", [0.001, 0.004, 0.01, 1 / 64])
@pytest.mark.parametrize("threads", [1, 2, 8])
def test_a_cpu_clock_that_ticks_tells_an_idle_machine_from_a_busy_one(tick, threads):
    def is_disturbed(start, elapsed, share):
        def reading(passed):
            running = (start + passed * share) // tick * tick
            return load.Reading({}, start + passed, running, running)

        return load.is_disturbed(reading(0), reading(elapsed), threads, cores=2)

    starts = [5 + step * tick / 7 for step in range(7)]
    lengths = [1e-4 * 1.2**step for step in range(45)]
    assert not any(is_disturbed(*case, 1) for case in itertools.product(starts, lengths))
    assert all(is_disturbed(start, 2, 0.01) for start in starts)
