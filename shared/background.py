"""A thread for work that the card need not wait for, such as compressing a video."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


class Background:
    """Makes calls in order on a thread of its own, while the caller goes on.

    If a call raises, those after it are not made, and the caller gets the error from `submit` or `wait`.
    As a context manager it finishes its calls at the end, even after an error or Ctrl+C.
    """

    def __init__(self, name: str, backlog: int = 1) -> None:
        """`backlog` is the most calls that may be unfinished at a time."""
        self._thread = ThreadPoolExecutor(1, name)
        self._backlog = backlog
        self._calls: deque[Future[None]] = deque()
        self._is_stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.wait()
        finally:
            self.join()

    def submit(self, work: Callable[[], object]) -> None:
        """Queues a call. If the backlog is full, it first waits for room."""
        while self._calls and (self._calls[0].done() or len(self._calls) >= self._backlog):
            self._calls.popleft().result()
        self._calls.append(self._thread.submit(self._call, work))

    def wait(self) -> None:
        """Returns once the calls so far are made, or raises the error of the one that failed."""
        while self._calls:
            self._calls.popleft().result()

    def join(self) -> None:
        """Ends the thread once its calls are made, and raises none of their errors. Any thread may call this."""
        self._thread.shutdown()

    def stop(self) -> None:
        """As `join`, but drops the calls that have not begun."""
        self._is_stopped = True
        self.join()

    def _call(self, work: Callable[[], object]) -> None:
        if self._is_stopped:
            return
        try:
            work()
        except BaseException:
            self._is_stopped = True
            raise
