from tests.app_fixtures import cli, grey_renderer, isolated, root  # noqa: F401
