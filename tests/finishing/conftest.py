from tests.app_fixtures import cli, grey_renderer, isolated, root  # noqa: F401
from tests.finishing.finishing_files import rife  # noqa: F401
