import dataclasses
import re

import pytest
import torch
from support import ROOT

import megapick as mp
from megapick.core.settings import Settings, settings_from_environment


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("workspace_limit", "512MiB", 512 << 20),
        ("workspace_limit", " 1.5 gb ", 1_500_000_000),
        ("workspace_limit", 0, 0),
        ("workspace_limit", 1e6, 1_000_000),
        ("workspace_limit", None, None),
        ("time_budget", "0.5", 0.5),
        ("timed_runs", "3", 3),
        ("allow_transforms", "Off", False),
        ("frozen_weights", 1, True),
        ("deny", "b, a,", ("a", "b")),
        ("deny", {"im2col"}, ("im2col",)),
        ("deny", None, ()),
        ("on_miss", "ERROR", "error"),
    ],
)
def test_values_are_read_as_people_write_them(name, value, expected):
    mp.configure(**{name: value})
    assert getattr(mp.get_settings(), name) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("workspace_limit", -1),
        ("workspace_limit", "lots"),
        ("workspace_limit", True),
        ("time_budget", float("nan")),
        ("time_budget", -1),
        ("timed_runs", 0),
        ("warmup_runs", 1.5),
        ("frozen_weights", "maybe"),
        ("frozen_weights", None),
        ("deny", [1]),
        ("force", ""),
        ("cache_dir", 3),
        ("on_miss", "ignore"),
    ],
)
def test_a_bad_value_is_named_and_nothing_changes(name, value):
    before = mp.get_settings()
    with pytest.raises(mp.SettingError, match=f"{name} must be"):
        mp.configure(allow_transforms=False, **{name: value})
    assert mp.get_settings() == before


def test_an_unknown_name_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'workspace'.*workspace_limit.*frozen_weights"):
        mp.configure(workspace=1)


def test_options_restores_only_what_it_set():
    def fail():
        with mp.options(timed_runs=2):
            mp.configure(warmup_runs=4)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert (mp.get_settings().timed_runs, mp.get_settings().warmup_runs) == (9, 4)


def test_the_environment():
    settings = settings_from_environment({"MEGAPICK_DENY": "a,b", "MEGAPICK_FORCE": " "})
    assert settings == Settings(deny=("a", "b"))
    with pytest.raises(ValueError, match="MEGAPICK_TIME_BUDGET must be"):
        settings_from_environment({"MEGAPICK_TIME_BUDGET": "soon"})
    with pytest.warns(mp.MegapickWarning, match="MEGAPICK_BUDGET is ignored"):
        settings_from_environment({"MEGAPICK_BUDGET": "1"})


def test_a_misspelt_algorithm_is_reported(conv):
    with mp.options(force="winograd"), pytest.raises(ValueError, match="winograd_f43"):
        mp.conv2d(*conv)
    with mp.options(deny="im2row"), pytest.warns(mp.MegapickWarning, match="im2row.*im2col"):
        mp.conv2d(*conv)


def test_the_manual_lists_every_setting():
    documented = re.findall(
        r"^\| `(\w+)` \|", (ROOT / "docs/reference/settings.md").read_text(), re.M
    )
    assert documented == [field.name for field in dataclasses.fields(Settings)]


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
def test_a_forced_variation_that_does_not_exist_is_warned_of(strategy):
    mp.set_execution_strategy(strategy)
    mp.configure(force="c_gemm:rows6_vectors4_depth512")
    with pytest.warns(mp.MegapickWarning, match="is forced, but c_gemm does not offer it"):
        mp.linear(torch.randn(64, 256), torch.randn(256, 256))


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
def test_a_forced_kernel_that_is_not_listed_at_this_size_is_warned_of(strategy):
    mp.set_execution_strategy(strategy)
    mp.configure(force="c_interleaved")
    with pytest.warns(mp.MegapickWarning, match="is forced, but it is not listed for conv1d"):
        mp.conv1d(torch.randn(2, 4098, 9), torch.randn(3, 4098, 3))
