from tests.app_fixtures import cli, grey_renderer, isolated  # noqa: F401
