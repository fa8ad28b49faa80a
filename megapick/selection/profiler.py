"""Choosing by measurement: what the store knows of a problem, completed by tuning."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from megapick.algorithms import rules
from megapick.algorithms.compiled import library
from megapick.core.algorithm import TORCH, Plan, Rewrite, Source
from megapick.core.caching import cached_property
from megapick.core.problem import Problem
from megapick.core.settings import Settings
from megapick.core.state import counters
from megapick.core.trial import Limits, Trial
from megapick.errors import DeviceLostError, is_out_of_memory, logger, reraise_if_fatal, summarise
from megapick.runtime import c_compiler, registry
from megapick.selection import candidates, pins
from megapick.store.crash_log import CrashLog
from megapick.store.entry import Entry
from megapick.store.files import open_store
from megapick.tuning import brief, device_lock, disturbance, picking, tuner
from megapick.tuning.isolation import isolated
from megapick.tuning.progress import Progress
from megapick.tuning.race import SLOW_CALL_SECONDS
from megapick.tuning.tuner import Search
from megapick.tuning.variations import LEADERS_VARIED, REWRITES_WITHIN_ON_GPU, Variations
from megapick.tuning.verify import UnexpectedLayout

# Of the time that is left, for a rewrite's sub-problem. The rest is for trying the result.
_SHARE_INSIDE = 0.7


class Profile:
    """One problem's entry in the store, seen under one set of limits."""

    def __init__(
        self,
        problem: Problem,
        limits: Limits,
        settings: Settings,
        ancestors: candidates.Ancestors = (),
        again: bool = False,
    ) -> None:
        """With `again`, the stored entry is ignored, and is replaced when this one is saved."""
        self.problem = problem
        self.limits = limits
        self.store = open_store(settings.cache_dir)
        self.again = again
        self.settings = settings
        self._ancestors = ancestors
        self._changed = False
        self._listing_seconds = 0.0
        self._inner_doubt: str | None = None
        self.is_disturbed = False  # then its times serve this process alone

    @property
    def request(self) -> pins.Request:
        return pins.Request(self.problem, self.limits, self.settings)

    def _load(self) -> Entry:
        return Entry() if self.again else self.store.load(self.problem)

    # All on demand: a size that reuses another needs none, and they cost a small call.
    @cached_property
    def entry(self) -> Entry:
        return self._load()

    @cached_property
    def _sources(self) -> dict[str, Source]:
        return candidates.usable_sources(self.problem, self._ancestors)

    @cached_property
    def _versions(self) -> set[tuple[str, str]]:
        return registry.versions()

    def _is_current(self, plan: Plan) -> bool:
        root = self._sources.get(plan[0].source)
        return (
            root is not None
            and root.version == plan[0].version
            and all((step.source, step.version) in self._versions for step in plan)
            and not any(step.source in self._ancestors for step in plan)
        )

    @property
    def trials(self) -> list[Trial]:
        """The stored trials of the algorithms that this process has, in the order of trial."""
        order, priced = list(self._sources), self.limits.mode.priced
        current = (priced(t) for plan, t in self.entry.trials.items() if self._is_current(plan))
        return sorted(current, key=lambda trial: order.index(trial.plan[0].source))

    @property
    def is_too_short(self) -> bool:
        """Whether torch keeps the call with no search, since any launch would cost more."""
        baseline = self._baseline_to_go_by()
        return baseline is not None and picking.is_too_short(baseline, self.limits.mode)

    def _baseline_to_go_by(self) -> Trial | None:
        """torch's trial, where its time alone may show that a search is of no use."""
        problem, limits = self.problem, self.limits
        is_one_call = not problem.in_graph and not self._ancestors
        if problem.device.kind == "cpu" or not is_one_call or limits.force:
            return None
        baseline = candidates.torch_trial(problem)
        baseline = self.entry.trials.get(baseline.plan, baseline)
        return None if limits.objection(baseline) else baseline

    def _needs_rivals(self) -> bool:
        baseline = self._baseline_to_go_by()
        return baseline is None or not (baseline.status == "untried" or self.is_too_short)

    @property
    def winner(self) -> Trial | None:
        return picking.pick(self.problem, self.limits, self.trials)

    @property
    def doubt(self) -> str | None:
        """Why the winner must not be pinned: on a better day another might have won."""
        admitted = self.limits.admitted(self.trials)
        if self.is_disturbed:
            return disturbance.BUSY
        if any(trial.status == "out_of_memory" for trial in admitted):
            return "memory ran out"
        if postponed := next((trial for trial in admitted if trial.is_postponed), None):
            return f"{postponed.name} was {postponed.reason}"
        return self._inner_doubt

    def pinned(self, entry: Entry | None = None) -> Plan | None:
        """The reproducible winner. If its algorithm has changed, it must be verified anew."""
        entry = entry or self.entry
        for plan in entry.pins.get(self.limits.key, ()):
            if plan in entry.trials and entry.trials[plan].status == "wrong":
                continue  # it was reused, or it is another machine's; a right result comes first
            names = {name for name, _ in self._versions}
            if all((s.source, s.version) in self._versions or s.source not in names for s in plan):
                return plan
            for trial in entry.trials.values():
                is_successor = _unversioned(trial.plan) == _unversioned(plan)
                is_fit = trial.is_verified and self.limits.objection(trial) is None
                if is_successor and is_fit and self._is_current(trial.plan):
                    return trial.plan
        return None

    def outdated_winners(self) -> Iterator[tuple[Trial, Plan]]:
        """Those of built-in algorithms that have a new version, each with its untried successor."""
        known = self.entry.trials
        best = picking.pick(self.problem, self.limits, list(known.values()))
        pins = self.entry.pins.get(self.limits.key, [])
        for old in filter(None, [*map(known.get, pins), best]):
            if old.is_verified and not registry.runs_users_code(old.plan):
                plan = registry.successor(old.plan)
                new = known.get(plan)
                if new is None or (new.status == "untried" and not new.is_postponed):
                    yield old, plan

    def record(self, trial: Trial) -> None:
        self.entry.record([trial])
        self._changed = True

    def list_new_sources(self) -> None:
        if self.problem.device.kind == "cpu" and not self.entry.trials:
            library.get_ready()
            vars(self).pop("_sources", None)  # its build may have failed
        news, start = Entry(listed=set(self.entry.listed)), self.problem.device.now()
        for source in self._sources.values() if self._needs_rivals() else [self._sources[TORCH]]:
            identity = (source.name, source.version)
            if identity not in self.entry.listed:
                trials = candidates.offered(self.problem, source, self._ancestors)
                if trials is not None:
                    news.record(trials)
                    news.listed.add(identity)
        if self.limits.force and ">" in self.limits.force:
            chains = candidates.by_name(self.problem, self.limits.force)
            news.record(trial for trial in chains if trial.plan not in self.entry.trials)
        self._changed |= bool(news.trials) or news.listed != self.entry.listed
        self.entry.absorb(news)
        for trial in self._reproducible_rewrites() if self.limits.reproducible else ():
            self.record(trial)
        self._listing_seconds += self.problem.device.now() - start

    def _reproducible_rewrites(self) -> Iterator[Trial]:
        """Those that are barred for torch's gradient inside them, around cuDNN's instead."""
        rewritten = [trial for trial in self.trials if trial.plan[1:]]
        served = {t.plan[0].source for t in rewritten if t.attributes.reproducible}
        for name in dict.fromkeys(trial.plan[0].source for trial in rewritten):
            rewrite = self._sources[name]
            if name not in served and isinstance(rewrite, Rewrite):
                part, ancestors = rewrite.supported_part(self.problem), (*self._ancestors, name)
                inner = candidates.by_rule(rewrite.subproblem(part), Limits(True), ancestors)
                trial = registry.new_trial(part, rewrite, inner)
                if trial.attributes.reproducible:
                    yield trial

    def missing(self) -> list[Trial]:
        admitted = self.limits.admitted(self.trials)
        if not self._needs_rivals():
            return [trial for trial in admitted if trial.is_torch and not trial.is_verified]
        done = {key for key, spent in self.entry.budgets.items() if spent >= self._budget}
        has_searched = self.limits.key in done
        if self.is_brief and not has_searched:
            # Another brief search would find the same leader, if these limits admit it.
            leader = picking.contenders(self.trials)[:1]
            is_new = any(trial.status == "untried" and not trial.reason for trial in admitted)
            is_known = bool(leader) and leader[0] in admitted and not is_new
            has_searched = is_known or self._brief_search in self.entry.budgets
        wanted = picking.missing(admitted, self.trials, has_searched)
        if self._full_search in self._searches and self._full_search not in done:
            # The leaders race again, for the neighbours that an earlier search left alone.
            leaders = [t for t in picking.contenders(admitted) if self._has_untested_neighbours(t)]
            # So do the rewrites, which a brief search does not tune inside.
            near = picking.contenders(admitted, REWRITES_WITHIN_ON_GPU)
            rewrites = [trial for trial in near if trial.plan[1:]]
            wanted += [t for t in leaders[:LEADERS_VARIED] + rewrites if t not in wanted]
        if c_compiler.recent_fault():
            wanted = [t for t in wanted if not (t.is_postponed and self._may_need_compiler(t))]
        if tuner.insists_on_compiling(self.settings):
            return wanted
        return [trial for trial in wanted if trial.reason != tuner.TOO_QUICK]

    def _may_need_compiler(self, trial: Trial) -> bool:
        return trial.attributes.compiled or registry.is_for_any_size(trial.plan[-1:])

    def _has_untested_neighbours(self, trial: Trial) -> bool:
        return self._sources[trial.plan[0].source].has_untested_neighbours

    @property
    def _searches(self) -> list[str]:
        """This search's names in the store. A full one does the work of an ordinary one too."""
        is_full = self.settings.effort == "full" and self.problem.device.kind != "cpu"
        return [self.limits.key, self._full_search] if is_full else [self.limits.key]

    @property
    def _full_search(self) -> str:
        return f"{self.limits.key} in full"

    @property
    def _brief_search(self) -> str:
        return f"{self.limits.key} briefly"

    @property
    def is_brief(self) -> bool:
        return brief.is_wanted(self.settings)

    @property
    def _budget(self) -> float:
        return min(self.settings.time_budget, 1e9)  # JSON has no infinity

    def reload(self) -> None:
        """Take in what other processes have stored meanwhile."""
        stored = self._load()
        self.entry.absorb(stored)
        self.entry.pins = stored.pins

    def tune(self) -> None:
        """Time what is missing, as a problem of the user's own: counted, logged and shown."""
        start, number = time.perf_counter(), counters.problems_profiled + 1
        try:
            with (
                device_lock.hold(self.problem.device),
                contextlib.closing(
                    Progress(self.problem, number, counters.tuning_seconds)
                ) as progress,
            ):
                self._complete(progress)
        finally:
            counters.tuning_seconds += time.perf_counter() - start
        counters.problems_profiled += 1
        logger.info("tuned %s in %.2f s", self.problem, time.perf_counter() - start)

    def _complete(self, progress: Progress) -> None:
        self._changed = True
        crash_log = CrashLog(self.store.path_of(self.problem))
        with self.recording_crashes(), isolated(self.problem.device), crash_log:
            if not self._needs_rivals():
                self._race(progress, crash_log)
                if self.is_too_short:
                    return
                self.list_new_sources()
            self.entry.record(crash_log.crashed(self.trials))
            was_forced = self.limits.admitted(self.trials) != self._unforced()
            self._race(progress, crash_log)
            is_free_now = self.limits.admitted(self.trials) == self._unforced()
            if was_forced and is_free_now and self.missing():
                self._race(progress, crash_log)  # the forced one proved unfit
        for key in [self._brief_search] if self.is_brief else self._searches:
            self.entry.budgets[key] = max(self._budget, self.entry.budgets.get(key, 0.0))

    @contextlib.contextmanager
    def recording_crashes(self) -> Iterator[None]:
        """Store the candidate that leaves the GPU unusable, so that the next process skips it."""
        try:
            yield
        except DeviceLostError as error:
            if crashed := error.crashed_trial:
                error.crashed_trial, self._changed = None, True
                if self.is_disturbed:
                    self.entry, self.is_disturbed = self.store.load(self.problem), False
                family, why = registry.family_of(crashed.plan), f"{crashed.name} {crashed.reason}"
                kin = [t for t in self.trials if registry.family_of(t.plan) == family]
                self.entry.record([*(t.disqualified("failed", why) for t in kin), crashed])
                self.save()
                if not self.store.is_unsaved(self.problem):
                    summary = str(error).rpartition(" Restart")[0]
                    error.args = (f"{summary} Restart the process, which will skip it.",)
            raise

    def _unforced(self) -> list[Trial]:
        return replace(self.limits, force=None).admitted(self.trials)

    def _race(self, progress: Progress, crash_log: CrashLog) -> None:
        wanted, stored_baseline = self.missing(), None
        baseline = next(trial for trial in self.trials if trial.is_torch)
        if baseline not in wanted and baseline in self._unforced():
            if baseline.status == "untried":
                wanted.append(baseline)
            elif picking.time_of(baseline) < SLOW_CALL_SECONDS / 4:  # it would run several times
                stored_baseline = self.entry.trials[baseline.plan]
        if not wanted:
            return

        # Listing counts, but may not leave the search without time.
        budget = self.settings.time_budget
        settings = self.settings.with_budget(max(budget - self._listing_seconds, budget / 2))
        untuned = candidates.by_rule(self.problem, replace(self.limits, reproducible=False))
        likely = rules.likely_plans(self.problem, wanted) if self.is_brief else None
        try:
            search = Search(
                self.problem, self.limits, settings, untuned.plan, progress, crash_log, likely
            )
            search.try_listed(wanted, stored_baseline)
            self._try_variations(search, progress)
            results = search.finish()
            self.is_disturbed |= search.is_disturbed
        except UnexpectedLayout as error:
            results = [replace(t, status="failed", reason=str(error)) for t in self.trials]
        except Exception as error:
            reraise_if_fatal(error)
            if not is_out_of_memory(error):
                raise
            results = [replace(t, status="out_of_memory", reason=summarise(error)) for t in wanted]
        self.entry.record(results)

    def _try_variations(self, search: Search, progress: Progress) -> None:
        variations = Variations(search, self._sources, set(self.entry.trials))
        for rewrite in variations.leading_rewrites():
            if search.seconds_left:
                try:
                    trial = self._tuned_inside(
                        rewrite, _SHARE_INSIDE * search.seconds_left, progress
                    )
                except Exception as error:
                    reraise_if_fatal(error)
                    logger.info("tuning inside %s failed", rewrite.name, exc_info=True)
                    continue
                if trial and variations.is_new(trial):
                    search.try_variation(trial)
        neighbours = variations.neighbours()
        while search.seconds_left and (trial := next(neighbours, None)):
            search.try_variation(trial)

    def _tuned_inside(self, rewrite: Rewrite, seconds: float, progress: Progress) -> Trial | None:
        """The rewrite, around the winner of its sub-problem."""
        part = rewrite.supported_part(self.problem)
        inner = Profile(
            rewrite.subproblem(part),
            candidates.inner_limits(self.limits, rewrite.workspace_bytes(part)),
            replace(self.settings.with_budget(seconds), force=None),
            (*self._ancestors, rewrite.name),
            self.again,
        )
        inner.list_new_sources()
        if inner.missing():
            inner._complete(progress)
        inner.save()
        self._inner_doubt = self._inner_doubt or inner.doubt
        self.is_disturbed |= inner.is_disturbed
        return inner.winner and registry.new_trial(part, rewrite, inner.winner)

    def save(self, pin: Plan | None = None) -> Plan | None:
        """Write what is new. Offer a reproducible winner, and get back the one that stands."""

        def merge(stored: Entry) -> None:
            if self.again:
                stored.forget(keeps_pins=bool(self._ancestors))
            stored.absorb(self.entry)
            if pin is not None:
                pins.add_unless(self.pinned(stored), stored, self.limits, pin)

        if self.is_disturbed or (not self._changed and pin is None):
            return None
        self._changed = False
        stored = self.store.update(self.problem, merge)
        if stored is None:
            if self.entry.trials:
                self.store.remember(self.problem, self.entry)
            return None
        self.entry, self.again = stored, False
        return self.pinned()


def _unversioned(plan: Plan) -> Plan:
    return tuple(step._replace(version="") for step in plan)
