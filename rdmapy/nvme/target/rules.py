"""Rules: their counts, their lifetimes, and what they raise.

A test adds and removes rules while the target's thread applies them. Each change is one list or
dictionary operation, so neither needs a lock.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rdmapy._base.checks import integer
from rdmapy._base.waiting import Signal, deadline_after, run, until
from rdmapy.errors import ClosedError, TimedOut
from rdmapy.nvme.target.plan import Plan
from rdmapy.nvme.target.records import Entry, SeenRequest

if TYPE_CHECKING:
    from typing_extensions import Self

_F = TypeVar("_F", bound=Callable[..., object])

# Gets the rule, the command or request that it matched, and the place for its decision.
Action: TypeAlias = Callable[["Rule", Any, Any], object]


class Rule:
    """A fault in force, until it has acted `times` times, or `remove`, or its `with` ends."""

    def __init__(
        self,
        book: RuleBook,
        home: list[Rule],
        name: str,
        matches: Callable[[Any], object],
        action: Action,
        skip: int,
        times: int | None,
        decided: Callable[[Any], object] | None,
    ) -> None:
        self._book, self._home, self._name = book, home, name
        self._matches, self._action, self._decided = matches, action, decided
        self._skip, self._times = skip, times
        self._hits = 0
        self._removed = False
        self._held: dict[Plan, None] = {}

    @property
    def hits(self) -> int:
        """How many commands or connections it has acted on."""
        return self._hits

    def wait(self, hits: int = 1, *, timeout: float | None = None) -> None:
        """Wait until it has acted that many times in all. Raises what any rule has raised.

        Raises:
            TimedOut: it has not.
            ClosedError: it never will, because it was removed or the target is closed.
        """
        hits = integer("hits", hits, 0, sys.maxsize if self._times is None else self._times)
        book = self._book

        def settled() -> bool:
            return self._hits >= hits or self._removed or book.closed or book.failure is not None

        in_time = run(until(settled, book, deadline_after(timeout)))
        book.raise_failure()
        if self._hits < hits:
            so_far = f"the rule ({self._name}) has acted {self._hits} of {hits} times"
            if in_time:
                raise ClosedError(f"{so_far}, and it was removed or its target is closed")
            raise TimedOut(so_far)

    def release(self) -> None:
        """Answer the commands that it holds now, oldest first. It goes on holding later ones."""
        for plan in list(self._held):
            if self._held.pop(plan, False) is None:
                plan.release(plan)

    def remove(self) -> None:
        """Stop acting, and release what it holds. This may be repeated."""
        self._removed = True
        self._retire()
        self.release()
        self._book.notify()

    def _retire(self) -> None:
        with contextlib.suppress(ValueError):
            self._home.remove(self)

    def _apply(self, subject: object, decision: object) -> None:
        try:
            if not self._matches(subject) or self._removed:
                return
            if self._skip:
                self._skip -= 1
                return
            if self._decided is not None and self._decided(decision):
                return  # an older rule has had its way, so this one waits for the next match
            self._action(self, subject, decision)
        except BaseException as error:  # pytest.fail and sys.exit raise no Exception
            self._fail(error)
            return
        self._hits += 1
        if self._hits == self._times:
            self._retire()
        if self._removed:  # meanwhile, so that nobody else would release this one
            self.release()
        self._book.notify()

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """For the test's own code, when it runs later than `_apply`."""
        try:
            yield
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._book.record_failure(error)
        self.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<Rule: {self._name}, {self._hits} hits>"


class RuleBook(Signal):
    """The rules of one target. Notified at each hit."""

    def __init__(self) -> None:
        super().__init__()
        self.commands: list[Rule] = []
        self.requests: list[Rule] = []
        self.failure: BaseException | None = None
        self.closed = False

    def add(
        self,
        home: list[Rule],
        name: str,
        matches: Callable[[Any], object],
        action: Action,
        skip: int,
        times: int | None,
        decided: Callable[[Any], object] | None,
    ) -> Rule:
        if self.closed:
            raise ClosedError("the NVMe target is closed")
        rule = Rule(self, home, name, matches, action, skip, times, decided)
        home.append(rule)
        return rule

    def plan_for(self, entry: Entry, release: Callable[[Plan], None]) -> Plan | None:
        """None if the command is to be treated as usual."""
        plan = Plan(release)
        acted = False
        for rule in self.commands[:]:
            before = rule._hits
            rule._apply(entry, plan)
            acted = acted or rule._hits != before
        return plan if acted else None

    def rejection_for(self, seen: SeenRequest) -> bytes | None:
        rejections: list[bytes] = []
        for rule in self.requests[:]:
            rule._apply(seen, rejections)
        return rejections[0] if rejections else None

    def record_failure(self, error: BaseException) -> None:
        """Keep the first, which explains those after it."""
        if self.failure is None:
            self.failure = error
        self.notify()

    def raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        self.closed = True
        self.commands.clear()
        self.requests.clear()
        self.notify()


def check_counts(skip: int, times: int | None) -> tuple[int, int | None]:
    skip = integer("skip", skip, 0, sys.maxsize)
    return skip, None if times is None else integer("times", times, 1, sys.maxsize)


def check_function(name: str, function: _F) -> _F:
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    return function
