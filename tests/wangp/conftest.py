from tests.app_fixtures import cli, grey_engine, isolated, root  # noqa: F401
