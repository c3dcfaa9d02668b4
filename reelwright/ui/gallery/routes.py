"""The routes that the Gallery tab's script calls. They are no part of the API, and may change."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Response

from reelwright.job.values import METADATA
from reelwright.ui.app_state import AppState
from reelwright.ui.finishing_list import METHOD_KEYS, listed_methods
from reelwright.ui.gallery import views
from reelwright.ui.gallery.actions import Gallery
from reelwright.ui.gallery.search import Query
from reelwright.ui.gallery.verdicts import Verdict
from reelwright.ui.responses import as_download, as_json, as_video, if_changed

Ids = Annotated[list[str], Body(embed=True, max_length=100_000)]


def router(app: AppState) -> APIRouter:
    routes = APIRouter(prefix="/gallery")
    gallery = Gallery(app)

    @routes.post("/view")
    def view(query: Query, known: Annotated[str, Body()] = "") -> Response:
        return if_changed(vars(gallery.view(query)), known)

    @routes.post("/tiles")
    def tiles(ids: Annotated[list[str], Body(embed=True, max_length=200)]) -> Response:
        return as_json({clip.id: views.tile(clip) for clip in gallery.clips(ids)})

    @routes.get("/details/{id}")
    def details(id: str) -> Response:
        return as_json(views.details(gallery.clip(id), shows_folders=not app.path_policy.is_remote))

    @routes.get("/thumbnail/{id}")
    def thumbnail(id: str) -> Response:
        jpeg = gallery.index.thumbnail(gallery.clip(id))
        return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})

    @routes.get("/video/{id}")
    def video(id: str) -> Response:
        return as_video(gallery.clip(id).file.path)

    @routes.get("/file/{id}")
    def file(id: str) -> Response:
        return as_download(gallery.clip(id).file.path)

    @routes.post("/judge")
    def judge(verdicts: Annotated[dict[str, Verdict], Body(embed=True)]) -> Response:
        return as_json(gallery.judge(verdicts))

    @routes.post("/delete")
    def delete(ids: Ids) -> Response:
        return as_json(vars(gallery.delete(ids)))

    @routes.post("/restore")
    def restore(ids: Ids) -> Response:
        return as_json(vars(gallery.restore(ids)))

    @routes.post("/destroy")
    def destroy(ids: Ids) -> Response:
        return as_json(vars(gallery.destroy(ids)))

    @routes.get("/finishing")
    def finishing_choices() -> Response:
        return as_json({key: listed_methods(key, app.settings) for key in METHOD_KEYS} | {"metadata": METADATA})

    @routes.post("/finish")
    def finish(ids: Ids, options: Annotated[dict[str, Any], Body()]) -> Response:
        return as_json(gallery.finish(ids, options))

    return routes
