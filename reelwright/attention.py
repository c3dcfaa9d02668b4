"""The public names for adding an attention mode, and for using our attention in diffusers."""

from shared.attention.backend import Attend, Attended, Backend, Options
from shared.attention.diffusers_models import use_in_diffusers

__all__ = ["Attend", "Attended", "Backend", "Options", "use_in_diffusers"]
