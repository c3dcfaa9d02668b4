"""The page's own HTTP routes, beside Gradio's, and the checks that every one of them passes."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Depends, HTTPException, Request

from reelwright.ui import queue_routes
from reelwright.ui.app_state import AppState
from reelwright.ui.form import routes as form_routes
from reelwright.ui.gallery import routes as gallery_routes
from reelwright.ui.wording import on_page
from shared.errors import UserError


def router(app: AppState) -> APIRouter:
    """The routes of the Generate, Gallery and Queue tabs, to be included in Gradio's app."""

    async def guard(request: Request) -> AsyncIterator[None]:
        """Admits only the page itself, after any login. A `UserError` becomes status 400 with its message."""
        if app.path_policy.is_remote and await request.app.get_current_user(request) is None:
            raise HTTPException(401, "You are logged out. Reload the page to log in.")
        if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise HTTPException(403, "Only the page itself may ask this.")
        try:
            yield
        except UserError as error:
            raise HTTPException(400, on_page(str(error)).encode(errors="replace").decode()) from error

    routes = APIRouter(dependencies=[Depends(guard)])
    routes.include_router(form_routes.router(app))
    routes.include_router(gallery_routes.router(app))
    routes.include_router(queue_routes.router(app))
    return routes
