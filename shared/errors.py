"""Errors that are not bugs: the user can fix them, or asked for them."""

import sys


class UserError(ValueError):
    """An error that is shown without a traceback. Its message says what failed, why, and how to fix it."""


class Cancelled(Exception):
    """The user stopped the job."""


def how_to_install(package: str) -> str:
    """Advice on installing a package. It names this Python, since a bare `pip` may be another environment's."""
    return f'Run "{sys.executable} -m pip install {package}"'
