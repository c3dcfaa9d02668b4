"""Failures that are the user's to mend, as opposed to bugs."""

import sys


class UserError(ValueError):
    """Its message names the thing, the cause and the way out, and is shown without a traceback."""


class Cancelled(Exception):
    """The user stopped the job."""


def how_to_install(package: str) -> str:
    """With this very Python, since a bare `pip` is seldom that of the application's own environment."""
    return f'Run "{sys.executable} -m pip install {package}"'
