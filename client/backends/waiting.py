"""Doing the client's own work while a server computes.

A backend sends a request, calls `use_the_wait`, and only then waits for the answer. The work thus stays on the caller's
thread, in which the caller's data sets and modules expect to run. It must not depend on the answer.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class _Offers(threading.local):
    def __init__(self) -> None:
        self.open: list[Later[Any]] = []


_offers = _Offers()


class Later(Generic[T]):
    """Work for the first wait in its `with` block that is for `least` evaluations or more.

    Calling this gives the work's result, or raises its error. If no wait came, the work is done then.
    """

    def __init__(self, work: Callable[[], T], least: int = 0) -> None:
        self._work, self._least, self._outcome, self._begun = work, least, Future[T](), False
        self.largest_query = 0

    def __enter__(self) -> Self:
        self._among = _offers.open
        self._among.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._among.remove(self)

    def __call__(self) -> T:
        self.do()
        return self._outcome.result(0)

    def suits(self, evaluations: int) -> bool:
        self.largest_query = max(self.largest_query, evaluations)
        return not self._begun and evaluations >= self._least

    def do(self) -> None:
        if not self._begun:
            self._begun = True
            try:
                self._outcome.set_result(self._work())
            except Exception as error:
                self._outcome.set_exception(error)  # the request in flight is paid for, and must be heard out


def has_work(evaluations: int) -> bool:
    """Whether this thread has anything to do while it waits for a query of this cost."""
    return sum(later.suits(evaluations) for later in _offers.open) > 0


def use_the_wait(evaluations: int) -> None:
    """The work that was offered last is needed first."""
    for later in _offers.open[::-1]:
        if later.suits(evaluations):
            later.do()


def ahead(items: Iterable[T]) -> Iterator[T]:
    """The items, each made during the queries about the one before: during a long one, if they differ in length."""
    source, largest = iter(items), 0
    following = list(islice(source, 1))
    while following:
        with Later(lambda: list(islice(source, 1)), largest // 2) as later:
            yield following.pop()
        following, largest = later(), later.largest_query
