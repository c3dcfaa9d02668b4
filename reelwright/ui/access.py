"""Access control: who may reach the page, and a check that keeps the page from fetching URLs."""

import ipaddress
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Depends, HTTPException, Request
from gradio_client.utils import is_http_url_like
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

USER = "reelwright"
_NO_PROXY = "no_proxy"  # the lower-case name wins over NO_PROXY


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
        options = {"server_name": self._host_in_urls, "share": self.share, "app_kwargs": app}
        if not self.is_remote:
            # Another site could otherwise point its own name at 127.0.0.1 and use the page from a visitor's browser.
            hosts = ["localhost", "127.0.0.1", "[::1]", self._host_in_urls]
            app["middleware"] = [Middleware(TrustedHostMiddleware, allowed_hosts=hosts)]
            return options
        password = self.password or secrets.token_urlsafe(12)
        hint = "your password." if self.password else f"password {password}"
        print(f"Log in as {USER} with {hint}", flush=True)
        return options | {"auth": partial(_admits, password), "auth_message": f"Reelwright. The user name is {USER}."}

    @contextmanager
    def reachable_despite_proxies(self) -> Iterator[None]:
        """Keeps Gradio from asking for its own page through the user's proxy, which cannot reach it.

        Downloads need the proxy, so this lasts only for the launch. A public link needs it even then.
        """
        before = os.environ.get(_NO_PROXY)
        os.environ[_NO_PROXY] = f"localhost,{self.host.strip('[]')}" if self.share else "*"
        try:
            yield
        finally:
            del os.environ[_NO_PROXY]
            if before is not None:
                os.environ[_NO_PROXY] = before

    @property
    def _host_in_urls(self) -> str:
        """The host, in brackets if it is an IPv6 address."""
        return f"[{self.host.strip('[]')}]" if ":" in self.host else self.host


def _admits(password: str, typed_name: str, typed_password: str) -> bool:
    """Whether a login is right. The name may be in any letter case, since phones capitalise it."""
    return secrets.compare_digest(typed_password.encode(), password.encode()) and typed_name.lower() == USER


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
