from tests.app_fixtures import cli, grey_renderer, isolated  # noqa: F401
from tests.render.conftest import clip, job_for, make, saved, variant  # noqa: F401
