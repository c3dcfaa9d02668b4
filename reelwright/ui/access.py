"""Who may reach the page."""

import ipaddress
import secrets
from dataclasses import dataclass
from typing import Any

from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

USER = "reelwright"


@dataclass(frozen=True)
class Access:
    host: str
    share: bool = False
    password: str | None = None

    @property
    def is_remote(self) -> bool:
        """A password means that others come too, if only through a tunnel or a proxy."""
        return self.share or bool(self.password) or not _is_loopback(self.host)

    def launch_options(self) -> dict[str, Any]:
        options = {"server_name": self.host, "share": self.share}
        if not self.is_remote:
            # Another site could otherwise point its own name at 127.0.0.1 and use the page from a visitor's browser.
            hosts = ["localhost", "127.0.0.1", "[::1]", self.host]
            return options | {"app_kwargs": {"middleware": [Middleware(TrustedHostMiddleware, allowed_hosts=hosts)]}}
        password = self.password or secrets.token_urlsafe(12)
        print(f"Log in as {USER} with " + ("your password." if self.password else f"password {password}"), flush=True)
        return options | {"auth": (USER, password), "auth_message": f"Reelwright. The user name is {USER}."}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
