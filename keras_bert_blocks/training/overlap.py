"""Work on a second thread, so that cores and devices do not stand idle while Python runs."""

import collections
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_AT_ONCE = 2


def overlapped(
    function: Callable[[Item], Result], items: Iterable[Item], may_overlap: Callable[[Item], bool]
) -> Generator[tuple[Item, Result], None, None]:
    """Works on two items at once, and yields each with its result, in order.

    The first item, and any that may not overlap, runs alone and on the caller's thread.
    """
    begun: collections.deque[tuple[Item, Future[Result]]] = collections.deque()

    def finish(leaving: int) -> Iterator[tuple[Item, Result]]:
        while len(begun) > leaving:
            item, future = begun.popleft()
            yield item, future.result()

    def begin(item: Item) -> bool:
        try:
            begun.append((item, workers.submit(function, item)))
        except RuntimeError:  # Python gives workers no more work once its main thread is ending.
            return False
        return True

    workers = ThreadPoolExecutor(_AT_ONCE)
    try:
        for number, item in enumerate(items):
            if number and may_overlap(item) and begin(item):
                yield from finish(leaving=_AT_ONCE)
            else:
                yield from finish(leaving=0)
                yield item, function(item)
        yield from finish(leaving=0)
    finally:
        workers.shutdown(cancel_futures=True)


def one_ahead(
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result, None, None]:
    """Yields each item's result, while another thread computes the next one's.

    The items are drawn on the caller's thread, since workers must talk to each other in one order.
    Each is drawn only when the one before is done with, since a stream may reuse its arrays.
    """
    items = iter(items)
    with ThreadPoolExecutor(1) as worker:
        for first in items:
            result = function(first)
            for item in items:
                try:
                    upcoming = worker.submit(function, item).result
                except RuntimeError:  # As in `overlapped`, the main thread is ending.
                    upcoming = functools.partial(function, item)
                yield result
                result = upcoming()
            yield result
