import itertools

import pytest
from support import counting, run_python

import megapick as mp
from megapick.strategy import strategy_from_environment

H, P, R = mp.Strategy.HEURISTIC, mp.Strategy.PROFILE, mp.Strategy.REPRODUCIBLE
STATES = [H, P, H | R, P | R]


def test_the_flags_have_megengines_values():
    assert {s.name: s.value for s in mp.Strategy} == {
        "HEURISTIC": 1,
        "PROFILE": 2,
        "REPRODUCIBLE": 4,
    }


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("HEURISTIC", H),
        ("PROFILE", P),
        ("REPRODUCIBLE", H | R),
        ("HEURISTIC_PROFILE", P),
        ("REPRODUCIBLE_HEURISTIC_PROFILE", P | R),
        ("PROFILE_REPRODUCIBLE_PROFILE", P | R),
        (" profile_Reproducible\n", P | R),
        *zip(map(mp.Strategy, range(8)), [H, H, P, P, H | R, H | R, P | R, P | R], strict=True),
    ],
)
def test_an_option_becomes_one_of_four_states(option, expected):
    for start in STATES:
        mp.set_execution_strategy(start)
        mp.set_execution_strategy(option)
        assert mp.get_execution_strategy() == expected


BAD_TEXT = ["", " ", "_", "PROFILE_", "_PROFILE", "PROFILE__REPRODUCIBLE", "PROFILE REPRODUCIBLE"]
BAD_TEXT += ["PROFILE|REPRODUCIBLE", "OPTIMIZED", "PROFILE_BOGUS", "Strategy.PROFILE", "2"]


@pytest.mark.parametrize("option", [*BAD_TEXT, 2, True, 2.0, None, b"PROFILE", ["PROFILE"]])
def test_a_refused_value_changes_nothing(option, conv):
    mp.set_execution_strategy(H | R)
    mp.conv2d(*conv)
    with pytest.raises(ValueError if isinstance(option, str) else TypeError, match="PROFILE"):
        mp.set_execution_strategy(option)
    assert (mp.get_execution_strategy(), mp.stats().cached_choices) == (H | R, 1)


@pytest.mark.parametrize(("start", "end"), list(itertools.product(STATES, STATES)))
def test_the_cache_is_emptied_exactly_when_the_profile_bit_changes(start, end, conv, clock):
    mp.set_execution_strategy(start)
    mp.conv2d(*conv)
    mp.set_execution_strategy(end)
    assert mp.stats().cached_choices == (1 if (P in start) == (P in end) else 0)


def test_coming_back_to_profile_times_nothing(conv, clock):
    mp.conv2d(*conv)
    with counting() as change:
        with mp.execution_strategy(H):
            mp.conv2d(*conv)
        mp.conv2d(*conv)
        mp.clear_algorithm_cache()
        mp.conv2d(*conv)
    assert (change.profiled, change.store_hits) == (0, 2)


def test_heuristic_neither_times_nor_reads_timings(conv, clock):
    clock.candidate("quick", 1e-4)
    assert mp.explain(mp.conv2d, *conv).chosen == "quick"
    mp.set_execution_strategy(H)
    clock.calls.clear()
    assert mp.explain(mp.conv2d, *conv).chosen == "torch"
    assert not clock.calls


def test_the_scope_restores_after_an_error_and_decorates():
    with pytest.raises(KeyError), mp.execution_strategy("PROFILE"):
        raise KeyError
    decorated = mp.execution_strategy(P | R)(mp.get_execution_strategy)
    assert [decorated(), mp.get_execution_strategy(), decorated()] == [P | R, H, P | R]


def test_the_conv_aliases_work_and_warn():
    with pytest.warns(DeprecationWarning, match="use set_execution_strategy") as caught:
        mp.set_conv_execution_strategy("PROFILE")
    assert caught[0].filename == __file__
    with pytest.warns(DeprecationWarning, match="use get_execution_strategy"):
        assert mp.get_conv_execution_strategy() == P


def test_the_environment():
    assert strategy_from_environment({"MEGENGINE_EXECUTION_STRATEGY": ""}) == H
    with pytest.raises(ValueError, match=r"MEGENGINE_EXECUTION_STRATEGY.*'FAST'"):
        strategy_from_environment({"MEGENGINE_EXECUTION_STRATEGY": "FAST"})
    with pytest.warns(FutureWarning, match="MEGENGINE_CONV_EXECUTION_STRATEGY is deprecated"):
        assert strategy_from_environment({"MEGENGINE_CONV_EXECUTION_STRATEGY": "PROFILE"}) == H


def test_the_environment_is_read_at_import():
    printed = run_python(
        "print(mp.get_execution_strategy().value, mp.get_settings().workspace_limit)",
        MEGENGINE_EXECUTION_STRATEGY="PROFILE_REPRODUCIBLE",
        MEGAPICK_WORKSPACE_LIMIT="2KiB",
    )
    assert printed == "6 2048"
