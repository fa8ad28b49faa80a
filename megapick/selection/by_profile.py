"""A choice under PROFILE: from the store, from its class of sizes, or by a search."""

from functools import partial

from megapick.core import state
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.settings import Settings
from megapick.core.state import Epoch
from megapick.core.trial import Limits
from megapick.errors import NotTunedError, reraise_if_fatal
from megapick.runtime.prepared import Choice
from megapick.selection import by_rule, deferred, rankings, reused, size_rule, winner
from megapick.selection.profiler import Profile
from megapick.selection.size_rule import SizeRule
from megapick.selection.winner import CHOICES
from megapick.tuning import allowance


def choose(problem: Problem, limits: Limits, epoch: Epoch, may_wait: bool = True) -> Choice:
    """By the first of these that answers: what is known already, a nearby size, and a search."""
    settings, is_explaining = epoch.settings, state.thread.is_explaining
    wants_full = is_explaining and settings.may_tune
    profile = Profile(problem, limits, settings.in_full() if wants_full else settings)
    if profile.request.is_left_to_rule:
        return by_rule.choose(problem, limits, "the rule chose first, and its bits must stay")

    by_size = SizeRule(profile, epoch)
    may_reuse = not problem.in_graph  # a program's layers are tuned at the size of its plan
    wants_search = settings.may_tune and (is_explaining or by_size.is_among_first_sizes)

    ranking = by_size.ranking() if may_reuse else None  # before its own entry: see `rankings`
    if ranking and limits.reproducible and limits.key not in profile.entry.pins:
        return reused.choice(by_size, ranking)  # it is a pin, and yields only to the size's own
    if choice := winner.stored(profile, accepts_unfinished=not settings.may_tune):
        return by_size.lend(choice)
    if may_reuse and (choice := _from_shared_batch(by_size)):
        return choice
    if ranking and not wants_search:
        return reused.choice(by_size, ranking)

    if settings.on_miss == "error":
        raise NotTunedError(f"no result is stored for {problem}, and on_miss is 'error'")
    if settings.record:
        return by_rule.choose(problem, limits, "nothing is stored, and record is set")
    if settings.on_miss == "heuristic":
        return winner.sticky_fallback(profile, "nothing is stored, and on_miss is 'heuristic'")

    if may_reuse and not wants_search and (choice := _from_nearest(by_size)):
        return choice
    if may_wait and may_reuse and not is_explaining and _must_wait(problem, limits, settings):
        waiting = by_rule.choose(problem, limits, "not tuned yet, because of tuning_share")
        return deferred.Deferred(
            waiting, limits, settings, partial(_search_now, problem, limits, epoch)
        )
    if winner.has_time_left(settings):
        return by_size.lend(winner.tuned(profile))
    return winner.sticky_fallback(profile, "total_time_budget is spent")


def _must_wait(problem: Problem, limits: Limits, settings: Settings) -> bool:
    """Not where the bits must stay, nor on a GPU, whose calls the clock does not see."""
    is_free = not (limits.reproducible or limits.force) and problem.device.kind == "cpu"
    return is_free and not allowance.can_afford(settings, deferred.likely_cost(problem))


def _search_now(problem: Problem, limits: Limits, epoch: Epoch) -> Choice:
    try:
        return choose(problem, limits, epoch, may_wait=False)
    except Exception as error:
        reraise_if_fatal(error)
        return by_rule.after_failure(problem, limits.reproducible, error)


def _from_nearest(by_size: SizeRule) -> Choice | None:
    """The class keeps what it borrows, in the store too."""
    profile, ranking = by_size.profile, by_size.borrow(size_rule.REACH)
    if not (ranking and ranking.plans):
        return None
    standing = None if ranking.is_in_doubt else rankings.save(profile, ranking)
    if profile.limits.reproducible:
        if standing is None:
            return winner.sticky_fallback(profile, winner.UNSTORED)
        profile.reload()  # another process may have pinned this size just before its class
        if profile.pinned() and (own := winner.stored(profile, accepts_unfinished=True)):
            return own
    return reused.choice(by_size, by_size.adopt(standing or ranking))


def _from_shared_batch(by_size: SizeRule) -> Choice | None:
    """`shared_batch_size`: the problem borrows from itself at that batch, however far, for good."""
    profile, epoch = by_size.profile, by_size.epoch
    problem, limits = profile.problem, profile.limits
    shared = sizes.at_batch(problem, epoch.settings.shared_batch_size)
    if shared is None:
        return None
    choices, key = epoch.caches[CHOICES], (shared, limits.reproducible, limits.mode)
    source = choices.get(key) or state.remember(choices, key, choose(shared, limits, epoch))
    if limits.reproducible and source.doubt:
        return winner.sticky_fallback(profile, winner.UNSTORED)
    if source.report.seconds:
        ranking = rankings.from_times(problem, limits, source)
    elif source.is_provisional:  # it runs a ranking itself
        ranking = rankings.Ranking(
            [source.plan, rankings.TORCH_PLAN], f"reused from {shared}", is_timed=True
        )
    else:
        return None
    ranking.is_timed = True
    if limits.reproducible:
        return reused.pinned_choice(by_size, ranking)
    return reused.choice(by_size, ranking)
