"""Turns a function that pushes items to a callback into an iterator."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Event, Thread, current_thread
from typing import Generic, TypeVar

from shared.errors import Cancelled

T = TypeVar("T")


class Relay(Generic[T]):
    """Runs a producer in a thread of its own, and hands over its items one at a time.

    The producer runs only while `take` waits for it. So no item piles up, and the two sides never work at once.
    """

    def __init__(self, produce: Callable[["Relay[T]"], None]) -> None:
        """`produce` calls `give` with each item. It starts at the first `take`."""
        self.stopped = Event()
        self._is_over = False
        self._requests: SimpleQueue[None] = SimpleQueue()
        self._replies: SimpleQueue[T | BaseException] = SimpleQueue()
        # Python waits for other threads before it runs the exit handlers, which are the last chance to close a relay.
        self._thread = Thread(target=self._run, args=(produce,), name="relay", daemon=True)

    def take(self) -> T:
        """The next item. Raises what the producer raised, and `StopIteration` once it has ended."""
        if self._is_over:
            raise StopIteration
        try:
            if self._thread.ident is None:
                self._thread.start()
            else:
                self._requests.put(None)
            reply = self._replies.get()
            if isinstance(reply, BaseException):
                raise reply
            return reply
        except BaseException:  # Ctrl+C too
            self.close()
            raise

    def give(self, item: T) -> None:
        """Hands over an item, and waits until the next one is wanted. Raises `Cancelled` after `stop`."""
        if not self.stopped.is_set():
            self._replies.put(item)
            self._requests.get()
        if self.stopped.is_set():
            raise Cancelled

    def stop(self) -> None:
        """Asks the producer to stop, so that `take` raises `Cancelled`. Any thread may call this."""
        self.stopped.set()
        self._requests.put(None)

    def close(self) -> None:
        """Ends the iteration, and waits until the producer has stopped."""
        self._is_over = True
        self.stop()
        if self._thread.is_alive() and self._thread is not current_thread():
            self._thread.join()

    def _run(self, produce: Callable[["Relay[T]"], None]) -> None:
        try:
            produce(self)
        except BaseException as error:
            self._replies.put(error)
        else:
            self._replies.put(StopIteration())
