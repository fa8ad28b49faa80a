"""From a problem to a choice, by the strategy."""

import logging
from fnmatch import fnmatchcase

from megapick.core import state
from megapick.core.device import Device
from megapick.core.problem import Problem
from megapick.core.state import Epoch
from megapick.core.trial import EAGER, Limits, Mode
from megapick.errors import (
    SettingError,
    logger,
    reraise_if_fatal,
    warn_once,
)
from megapick.runtime import registry
from megapick.runtime.prepared import Choice
from megapick.selection import batch_invariance, by_profile, by_rule, winner
from megapick.selection.winner import CHOICES
from megapick.strategy import Strategy
from megapick.workload import recording


def wants_reproducible(epoch: Epoch, device: Device) -> bool:
    is_asked = Strategy.REPRODUCIBLE in epoch.strategy or epoch.settings.batch_invariant
    return is_asked or device.wants_determinism()


def select(problem: Problem, epoch: Epoch, mode: Mode = EAGER) -> Choice:
    reproducible = wants_reproducible(epoch, problem.device)
    if epoch.settings.batch_invariant and batch_invariance.covers(problem):
        piece = _select(batch_invariance.piece_of(problem), epoch, True, EAGER)
        if not batch_invariance.treats_rows_alike(piece):
            piece = _select(batch_invariance.piece_of(problem, rows=1), epoch, True, EAGER)
        whole = batch_invariance.whole(problem, piece, epoch.limits(True))
        return whole or batch_invariance.InPieces(problem, piece)
    return _select(problem, epoch, reproducible, mode)


def _select(problem: Problem, epoch: Epoch, reproducible: bool, mode: Mode) -> Choice:
    key = (problem, reproducible, mode)
    choices = epoch.caches[CHOICES]
    if (choice := choices.get(key)) is not None:
        if reproducible or not (choice.is_provisional and state.thread.is_explaining):
            return choice
        choices.pop(key, None)
    limits = epoch.limits(reproducible, mode)
    check_names(limits)
    if epoch.settings.record:
        recording.record(problem, epoch.settings.record, epoch.settings.frozen_weights)
    if problem.device.is_capturing():
        return _by_strategy(problem, limits, epoch)  # not kept: a later call must get its tuning
    if Strategy.PROFILE not in epoch.strategy:
        return state.remember(choices, key, _by_strategy(problem, limits, epoch))
    with state.tuning_lock:
        if (choice := choices.get(key)) is None:
            choice = state.remember(choices, key, _by_strategy(problem, limits, epoch))
            if logger.isEnabledFor(logging.INFO):  # a resized choice makes its report on demand
                logger.info("%s runs %s: %s", problem, choice.report.chosen, choice.report.why)
        return choice


def _by_strategy(problem: Problem, limits: Limits, epoch: Epoch) -> Choice:
    """Whatever goes wrong in choosing, the user's call is still answered."""
    is_profiled = Strategy.PROFILE in epoch.strategy
    try:
        if problem.device.is_capturing():  # so nothing may be timed or synchronised
            stored = is_profiled and winner.without_running(problem, limits, epoch)
            why = "not tuned before the graph capture"
            return stored or by_rule.choose(problem, limits, why, may_run=False)
        if is_profiled:
            return by_profile.choose(problem, limits, epoch)
        return by_rule.choose(problem, limits, "HEURISTIC")
    except Exception as error:
        reraise_if_fatal(error)
        return by_rule.after_failure(problem, limits.reproducible, error)


def check_names(limits: Limits) -> None:
    """Checked here rather than in `configure`, since an algorithm may be registered later."""
    if limits.force is None and not limits.deny:
        return
    names = sorted({source.name for source in registry.all_sources()})

    def is_unknown(chain: str) -> bool:
        sources = (step.partition(":")[0] for step in chain.split(">"))
        return not all(any(fnmatchcase(name, source) for name in names) for source in sources)

    valid = f"the algorithms are {', '.join(names)}"
    if limits.force is not None and is_unknown(limits.force):
        raise SettingError(f"force={limits.force!r} names no algorithm; {valid}")
    for pattern in filter(is_unknown, limits.deny):
        warn_once(("deny", pattern), f"deny={pattern!r} names no algorithm; {valid}")
