"""Access control: who may reach the page, and a check that keeps the page from fetching URLs."""

import ipaddress
import json
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Depends, HTTPException, Request
from gradio_client.utils import is_http_url_like
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

USER = "reelwright"


@dataclass(frozen=True)
class Access:
    """Where the page is served, and its password."""

    host: str
    share: bool = False
    password: str | None = None

    @property
    def is_remote(self) -> bool:
        """Whether other machines may reach the page. A password implies that, if only through a proxy."""
        return self.share or bool(self.password) or not _is_loopback(self.host)

    def launch_options(self) -> dict[str, Any]:
        """Arguments for Gradio's `launch`. A shared page gets a login, with a made-up password if need be."""
        app: dict[str, Any] = {"dependencies": [Depends(_refuse_urls)]}
        options = {"server_name": self.host, "share": self.share, "app_kwargs": app}
        if not self.is_remote:
            # Another site could otherwise point its own name at 127.0.0.1 and use the page from a visitor's browser.
            hosts = ["localhost", "127.0.0.1", "[::1]", self.host]
            app["middleware"] = [Middleware(TrustedHostMiddleware, allowed_hosts=hosts)]
            return options
        password = self.password or secrets.token_urlsafe(12)
        hint = "your password." if self.password else f"password {password}"
        print(f"Log in as {USER} with {hint}", flush=True)
        return options | {"auth": (USER, password), "auth_message": f"Reelwright. The user name is {USER}."}


async def _refuse_urls(request: Request) -> None:
    """Refuses a request that gives a URL in place of a file.

    Gradio would relay a URL that is given to its file route, and download one that is given as a file's path.
    """
    paths = list(request.path_params.values())
    if request.method == "POST" and "json" in (request.headers.get("content-type") or "json").lower():
        with suppress(ValueError):
            json.loads(await request.body(), object_hook=lambda value: paths.append(value.get("path")))
    if any(map(is_http_url_like, paths)):
        raise HTTPException(403, "The page fetches no URLs. Download the file, then upload it.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
