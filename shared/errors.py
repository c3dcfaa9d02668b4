"""Failures that are the user's to mend, as opposed to bugs."""


class UserError(ValueError):
    """Its message names the thing, the cause and the way out, and is shown without a traceback."""


class Cancelled(Exception):
    """The user stopped the job."""
