"""Rules: their counts, their lifetimes, and what they raise.

A test adds and removes rules while the target's thread applies them. Each change is one list or
dictionary operation, so neither needs a lock.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rdmapy._base.checks import integer
from rdmapy._base.waiting import Signal, deadline_after, run, until
from rdmapy.errors import ClosedError, TimedOut
from rdmapy.nvme.target.plan import Plan
from rdmapy.nvme.target.records import Entry, SeenRequest
from rdmapy.nvme.target.runner import Runner
from rdmapy.nvme.transport import insist

if TYPE_CHECKING:
    from typing_extensions import Self

_F = TypeVar("_F", bound=Callable[..., object])

# Gets the rule, the command or request that it matched, and the place for its decision.
Action: TypeAlias = Callable[["RuleCore", Any, Any], object]


@dataclasses.dataclass(eq=False, slots=True)
class RuleCore:
    """The inside of a `Rule`.

    Attributes:
        home: the list of the book that it is in while it acts.
        matches: a cheap test that raises nothing. `when` is the test's own, and comes second.
        decided: whether an older rule has had its way, so that this one waits for the next match.
        arriving: those among its `hits` whose data is still on its way, which `wait` leaves out.
    """

    book: RuleBook
    home: list[RuleCore]
    name: str
    matches: Callable[[Any], object]
    when: Callable[[Any], object] | None
    action: Action
    skip: int
    times: int | None
    decided: Callable[[Any], object] | None
    hits: int = 0
    arriving: int = 0
    blocks: bool = False
    removed: bool = False
    held: dict[Plan, None] = dataclasses.field(default_factory=dict)

    @property
    def settled_hits(self) -> int:
        return max(self.hits - self.arriving, 0)

    def apply(self, subject: object, decision: object) -> bool:
        """To a subject that matches. Returns whether it has acted."""
        try:
            if (self.when is not None and not self.when(subject)) or self.removed:
                return False
            if self.skip:
                self.skip -= 1
                return False
            if self.decided is not None and self.decided(decision):
                return False
            self.action(self, subject, decision)
        except BaseException as error:  # pytest.fail and sys.exit raise no Exception
            self._fail(error)
            return False
        self.hits += 1
        if self.hits == self.times:
            self._retire()
        if self.removed:  # meanwhile, so that nobody else would release this one
            self.release()
        self.book.notify()
        return True

    def block(self, plan: Plan) -> None:
        """Keep the command from being carried out."""
        self.blocks = True
        self.arriving += 1
        plan.watchers.append(self)
        plan.blockers.add(self)
        self.held[plan] = None

    def count_arrival(self) -> None:
        self.arriving -= 1
        self.book.notify()

    def release(self, plans: Iterable[Plan] | None = None) -> None:
        for plan in list(self.held) if plans is None else plans:
            plan.holders.discard(self)
            plan.blockers.discard(self)
            plan.release(plan)
            self.held.pop(plan, None)  # last, so that a repeat finishes what was interrupted

    def remove(self) -> None:
        self.removed = True
        self._retire()
        self.release()
        self.book.notify()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """For the test's own code, when it runs later than `apply`."""
        try:
            yield
        except BaseException as error:
            self._fail(error)

    def _retire(self) -> None:
        if self in self.home:  # no call lets another thread come between these two lines
            self.home.remove(self)

    def _fail(self, error: BaseException) -> None:
        self.book.record_failure(error)
        self.remove()


class Rule:
    """A fault in force, until it has acted `times` times, or `remove`, or its `with` ends."""

    def __init__(self, core: RuleCore) -> None:
        self._core = core

    @property
    def hits(self) -> int:
        """How many commands or connections it has acted on."""
        return self._core.hits

    def wait(self, hits: int = 1, *, timeout: float | None = None) -> None:
        """Wait until it has acted that many times in all. Raises what any rule has raised.

        Raises:
            TimedOut: it has not.
            ClosedError: it never will, because it was removed or the target is closed.
        """
        rule, book = self._core, self._core.book
        hits = integer("hits", hits, 0, sys.maxsize if rule.times is None else rule.times)

        def settled() -> bool:
            return (
                rule.settled_hits >= hits or rule.removed or book.closed or book.failure is not None
            )

        in_time = run(until(settled, book, deadline_after(timeout)))
        book.raise_failure()
        if (counted := rule.settled_hits) < hits:
            so_far = f"the rule ({rule.name}) has acted {counted} of {hits} times"
            if in_time:
                raise ClosedError(f"{so_far}, and it was removed or its target is closed")
            raise TimedOut(so_far)

    def release(self) -> None:
        """Let the commands that it holds now go on, oldest first. It goes on holding later ones."""
        insist(self._core.release, list(self._core.held))
        self._let_writes_land()

    def remove(self) -> None:
        """Stop acting, and release what it holds. This may be repeated."""
        insist(self._core.remove)
        self._let_writes_land()

    def _let_writes_land(self) -> None:
        if self._core.blocks:
            self._core.book.runner.catch_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        insist(self._core.remove)
        self._let_writes_land()

    def __repr__(self) -> str:
        return f"<Rule: {self._core.name}, {self._core.hits} hits>"


class RuleBook(Signal):
    """The rules of one target. Notified at each hit.

    Attributes:
        opcodes: no rule matches a command with another. It only grows, so it needs no lock.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner
        self.commands: list[RuleCore] = []
        self.requests: list[RuleCore] = []
        self.opcodes: set[int] = set()
        self.failure: BaseException | None = None
        self.closed = False

    def add(self, core: RuleCore) -> Rule:
        if self.closed:
            raise ClosedError("the NVMe target is closed")
        rule = Rule(core)
        core.home += (core,)  # no call from here on, so the caller gets every rule that is in force
        return rule

    def plan_for(
        self,
        entry: Entry,
        release: Callable[[Plan], None],
        on_match: Callable[[], None] | None = None,
    ) -> Plan | None:
        """None if the command is to be treated as usual."""
        plan = None
        for rule in self.commands[:]:
            if rule.matches(entry):
                if on_match is not None:
                    on_match()
                if rule.apply(entry, tried := plan or Plan(release)):
                    plan = tried
        return plan

    def rejection_for(self, seen: SeenRequest) -> bytes | None:
        rejections: list[bytes] = []
        for rule in self.requests[:]:
            if rule.matches(seen):
                rule.apply(seen, rejections)
        return rejections[0] if rejections else None

    def record_failure(self, error: BaseException) -> None:
        """Keep the first, which explains those after it."""
        if self.failure is None:
            self.failure = error
        self.notify()

    def wait_for_failure(self) -> None:
        """Block until there is something to raise, such as the loss of the device."""
        run(until(lambda: self.failure, self, math.inf))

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
