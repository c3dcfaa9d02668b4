"""The public names that a package needs to add an attention mode."""

from shared.attention.backend import Attend, Attended, Backend, Options

__all__ = ["Attend", "Attended", "Backend", "Options"]
