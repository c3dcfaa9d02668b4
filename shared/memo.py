"""Memoisation that lasts only while a batch is planned, so that no result outlives the files it came from."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from shared.errors import UserError

P = ParamSpec("P")
T = TypeVar("T")

_cache: ContextVar[dict[Hashable, Any] | None] = ContextVar("memo", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Turns memoisation on, with an empty cache that is dropped at the end."""
    token = _cache.set({})
    try:
        yield
    finally:
        _cache.reset(token)


def recall(key: Hashable, compute: Callable[[], T]) -> T:
    """Returns `compute()`. Inside `remembering`, its result or its `UserError` is cached under `key`."""
    cache = _cache.get()
    if cache is None:
        return compute()
    if key not in cache:
        try:
            cache[key] = compute()
        except UserError as error:
            cache[key] = error
    if isinstance(cache[key], UserError):
        raise UserError(str(cache[key]))
    result: T = cache[key]
    return result


def remembered(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator that applies `recall`, keyed by the arguments. Callers must not modify the result."""

    @wraps(function)
    def recalling(*args: P.args, **kwargs: P.kwargs) -> T:
        return recall((function, args, *kwargs.items()), lambda: function(*args, **kwargs))

    return recalling
