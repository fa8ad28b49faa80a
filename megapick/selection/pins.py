"""The pin protocol, for problems and graphs: all processes on one store come to one winner.

1. Under REPRODUCIBLE, search only if the winner can be stored, and only with the device's lock.
2. Look in the store again, since the last holder of the lock may have done the work.
3. Pin no winner that is in doubt. The first pin stands, and the loser of a race runs it too.
4. With no pin, the rule chooses, and goes on choosing for the life of the process.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from megapick.core import state
from megapick.core.algorithm import Plan
from megapick.core.settings import Settings
from megapick.core.trial import Limits
from megapick.errors import warn_once
from megapick.store.entry import Entry
from megapick.store.files import Subject, open_store
from megapick.tuning import device_lock

# Reproducible requests that the rule had to answer. Never cleared: the bits must not change.
LEFT_TO_RULE = state.Slot(set[Hashable])


class Request(NamedTuple):
    subject: Subject
    limits: Limits
    settings: Settings

    @property
    def key(self) -> int:
        subject, limits, settings = self
        data = repr(subject.as_data())
        return hash((data, subject.device, limits, settings.cache_dir, settings.on_miss))

    @contextlib.contextmanager
    def searching(self) -> Iterator[bool]:
        """Steps 1 and 2. Yields whether to go on."""
        store = open_store(self.settings.cache_dir)
        if self.limits.reproducible and not store.can_write(self.subject):
            yield False
        else:
            with device_lock.hold(self.subject.device):
                yield True

    def warn_of_doubt(self, name: str, doubt: str) -> None:
        """Step 3, for a winner that is left out of the store."""
        outcome = "its result serves this process, and is not stored"
        if self.limits.reproducible:
            outcome = "no winner is stored, and the rule chooses for the life of this process"
        topic = ("doubt", type(self.subject), self.limits.reproducible)
        warn_once(topic, f"while {name} was tuned, {doubt}; {outcome}")

    @property
    def is_left_to_rule(self) -> bool:
        left = state.process[LEFT_TO_RULE]
        return bool(left) and self.key in left

    def leave_to_rule(self) -> None:
        """Step 4."""
        if self.limits.reproducible:
            state.process[LEFT_TO_RULE].add(self.key)

    def reopen(self) -> None:
        """Let a winner serve where the rule had to, though that changes the bits."""
        state.process[LEFT_TO_RULE].discard(self.key)


def add_unless(standing: object, entry: Entry, limits: Limits, plan: Plan) -> bool:
    """Step 3, on an entry that was read under the store's lock."""
    if standing is None:
        entry.pins.setdefault(limits.key, []).append(plan)
    return standing is None
