"""The page's own routes, called in this process as the tabs' scripts call them."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.testclient import TestClient
from markupsafe import Markup

from reelwright.job.settings import Settings
from reelwright.ui import routes
from reelwright.ui.app_state import AppState


class Refused(Exception):
    pass


class Routes:
    def __init__(self, is_remote=False, output_dir="outputs"):
        self.app = AppState(Settings(device="cpu", output_dir=output_dir), is_remote)
        self.outputs = Path(output_dir).absolute()
        server = FastAPI()
        server.include_router(routes.router(self.app))
        server.get_current_user = self._logged_in
        self.http = TestClient(server)

    async def _logged_in(self, request):
        return "reelwright"

    def get(self, route, **options):
        return _checked(self.http.get(route, **options))

    def post(self, route, **body):
        return _checked(self.http.post(route, json=body)).json()

    def view(self, **query):
        return self.post("/gallery/view", query=query)

    def ids(self, **query):
        return self.view(**query)["ids"]

    def titles(self, **query):
        tiles = self.post("/gallery/tiles", ids=self.ids(**query)).values()
        return [Markup(tile.split('aria-label="')[1].split('"')[0]).unescape() for tile in tiles]

    def rows(self):
        return dict(self.get("/queue/view").json()["rows"])


def _checked(response):
    if response.is_error:
        raise Refused(f"{response.status_code} {response.json()['detail']}")
    return response
