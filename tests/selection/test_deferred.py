"""`tuning_share`: a search waits until the job can afford it."""

import time

import pytest
import torch.nn.functional as F
from support import assert_near

import megapick as mp
from megapick.core.state import counters


@pytest.fixture
def slow_job(clock, monkeypatch):
    """One that has spent a second on tuning already. Gives the way to let time pass."""
    now = [time.perf_counter()]
    monkeypatch.setattr(time, "perf_counter", lambda: now.__setitem__(0, now[0] + 1e-4) or now[0])
    monkeypatch.setattr(counters, "tuning_seconds", 1.0)
    monkeypatch.setattr(counters, "seconds_saved", 0.0)
    monkeypatch.setattr(counters, "problems_waiting", 0)
    mp.configure(tuning_share=0.05)
    clock.candidate("quick", 0.25e-3, F.conv2d)
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_a_search_waits_until_the_job_has_run_long_enough(slow_job, clock, conv):
    for _ in range(30):
        assert_near(mp.conv2d(*conv), F.conv2d(*conv))
    assert (clock.calls["quick"], counters.problems_waiting) == (0, 1)
    slow_job(100)
    mp.conv2d(*conv)
    searched = clock.calls["quick"]
    assert_near(mp.conv2d(*conv), F.conv2d(*conv))
    assert (clock.calls["quick"] - searched, counters.problems_waiting) == (1, 0)


def test_a_reproducible_choice_never_waits(slow_job, clock, conv):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.conv2d(*conv)
    assert counters.problems_waiting == 0
    assert clock.calls["quick"]


@pytest.mark.parametrize("share", [-1, "much"])
def test_a_bad_share_is_refused(share):
    with pytest.raises(mp.SettingError, match="tuning_share"):
        mp.configure(tuning_share=share)
