"""A choice under PROFILE: from the store, reused from another size, or by a search."""

from megapick.core import state
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.state import Epoch
from megapick.core.trial import Limits
from megapick.errors import NotTunedError
from megapick.runtime.prepared import Choice
from megapick.selection import by_rule, pins, reuse, winner
from megapick.selection.profiler import Profile


def choose(problem: Problem, limits: Limits, epoch: Epoch) -> Choice:
    settings = epoch.settings
    if pins.Request(problem, limits, settings).is_left_to_rule:
        return by_rule.choose(problem, limits, "the rule chose first, and its bits must stay")
    profile = Profile(problem, limits, settings)
    may_tune = settings.on_miss == "tune" and not settings.record
    if choice := winner.stored(profile, accepts_unfinished=not may_tune):
        return reuse.offer(choice, epoch)

    if not problem.in_graph and (shared := sizes.at_batch(problem, settings.shared_batch_size)):
        key = (shared, limits.reproducible, limits.mode)
        choice = epoch.choices.get(key) or choose(shared, limits, epoch)
        if tuned := reuse.tuned_size_behind(state.remember(epoch.choices, key, choice)):
            return reuse.reused(profile, [tuned], epoch, is_for_good=True)
    if settings.on_miss == "error":
        raise NotTunedError(f"no result is stored for {problem}, and on_miss is 'error'")
    if settings.record:
        return by_rule.choose(problem, limits, "nothing is stored, and record is set")
    if settings.on_miss == "heuristic":
        return winner.sticky_fallback(profile, "nothing is stored, and on_miss is 'heuristic'")

    nearest, has_had_its_sizes = reuse.tuned_sizes(problem, epoch)
    if has_had_its_sizes or not winner.has_time_left(settings):
        return reuse.reused(profile, nearest, epoch, is_for_good=False)
    if nearest and not any(size.is_in_use for size in nearest) and not limits.force:
        return reuse.tuned_briefly(profile, epoch)
    return reuse.tuned_and_offered(profile, epoch)
