"""Answers that are kept only while many jobs are planned at once, so that none outlives the files it came from."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from shared.errors import UserError

P = ParamSpec("P")
T = TypeVar("T")

_answers: ContextVar[dict[Hashable, Any] | None] = ContextVar("answers", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


def recall(key: Hashable, work_out: Callable[[], T]) -> T:
    """Within `remembering`, works each key's answer or refusal out once. Elsewhere, every time."""
    if (answers := _answers.get()) is None:
        return work_out()
    if key not in answers:
        try:
            answers[key] = work_out()
        except UserError as error:
            answers[key] = error
    if isinstance(answers[key], UserError):
        raise UserError(str(answers[key]))
    answer: T = answers[key]
    return answer


def remembered(function: Callable[P, T]) -> Callable[P, T]:
    """`recall`, keyed by the arguments. Callers must leave the answer as it is."""

    @wraps(function)
    def recalling(*args: P.args, **kwargs: P.kwargs) -> T:
        return recall((function, args, *kwargs.items()), lambda: function(*args, **kwargs))

    return recalling
