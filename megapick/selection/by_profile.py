"""A choice under PROFILE: from the store, from its class of sizes, or by a search."""

from megapick.core import state
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.state import Epoch
from megapick.core.trial import Limits
from megapick.errors import NotTunedError
from megapick.runtime.prepared import Choice
from megapick.selection import by_rule, pins, reuse, tuned_sizes, winner
from megapick.selection.profiler import Profile
from megapick.selection.winner import CHOICES


def choose(problem: Problem, limits: Limits, epoch: Epoch) -> Choice:
    settings, is_explaining = epoch.settings, state.thread.is_explaining
    if pins.Request(problem, limits, settings).is_left_to_rule:
        return by_rule.choose(problem, limits, "the rule chose first, and its bits must stay")
    may_tune = settings.on_miss == "tune" and not settings.record
    settings = settings.in_full() if is_explaining and may_tune else settings
    profile = Profile(problem, limits, settings)
    if not is_explaining and (choice := reuse.at_once(profile, epoch)):
        return choice
    # Timings with no pin yield to the class, even where no pin can be written.
    entry = profile.entry
    is_unpinned = limits.reproducible and entry.trials and limits.key not in entry.pins
    if is_unpinned and (choice := reuse.of_its_class(profile, epoch)):
        return choice
    if choice := winner.stored(profile, accepts_unfinished=not may_tune):
        return tuned_sizes.offer(choice, epoch)

    if not problem.in_graph and (shared := sizes.at_batch(problem, settings.shared_batch_size)):
        key = (shared, limits.reproducible, limits.mode)
        choice = epoch.caches[CHOICES].get(key) or choose(shared, limits, epoch)
        choice = state.remember(epoch.caches[CHOICES], key, choice)
        if choice := reuse.of_shared_batch(profile, choice, epoch):
            return choice
    if limits.reproducible and (choice := reuse.of_its_class(profile, epoch)):
        return choice
    nearest, has_had_its_sizes = tuned_sizes.near(problem, epoch)
    is_due = is_explaining or bool(nearest and not has_had_its_sizes)
    is_bound_to_class = not limits.reproducible and not (may_tune and is_due)
    if is_bound_to_class and (choice := reuse.of_its_class(profile, epoch)):
        return choice
    if settings.on_miss == "error":
        raise NotTunedError(f"no result is stored for {problem}, and on_miss is 'error'")
    if settings.record:
        return by_rule.choose(problem, limits, "nothing is stored, and record is set")
    if settings.on_miss == "heuristic":
        return winner.sticky_fallback(profile, "nothing is stored, and on_miss is 'heuristic'")

    if not is_due and (choice := reuse.of_nearest(profile, nearest, epoch)):
        return choice
    if winner.has_time_left(settings):
        return tuned_sizes.tune(profile, epoch)
    choice = reuse.of_its_class(profile, epoch) or reuse.of_nearest(profile, nearest, epoch)
    return choice or winner.sticky_fallback(profile, "total_time_budget is spent")
