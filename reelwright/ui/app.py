"""Starts the web page, and the worker behind it."""

import os
import shutil
import signal
import webbrowser

from gradio import processing_utils

from reelwright.job.settings import Settings
from reelwright.ui import routes
from reelwright.ui.access import Access
from reelwright.ui.app_state import AppState
from reelwright.ui.files import remove_leftovers, served_folder
from reelwright.ui.page import build_page
from reelwright.ui.style import css, theme
from shared.errors import UserError

MAX_UPLOAD = "2gb"


def serve(
    settings: Settings,
    host: str = "127.0.0.1",
    port: int = 7860,
    share: bool = False,
    password: str | None = None,
    open_browser: bool = False,
) -> None:
    """Serves the page until the process is stopped.

    Any host but loopback, and `share`, need a password. One is made and printed if none is given.
    """
    os.environ["GRADIO_TEMP_DIR"] = str(served_folder())  # Gradio's default is shared with other programs
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    # If Gradio finds ffmpeg, it runs ffprobe on each video that it shows, and fails where that is missing.
    if not shutil.which("ffprobe"):
        processing_utils.ffmpeg_installed = lambda: False
    remove_leftovers()
    access = Access(host, share, password)
    app = AppState(settings, access.is_remote)
    page = build_page(app)
    try:
        with access.reachable_despite_proxies():
            page.launch(
                server_port=port,
                prevent_thread_lock=True,
                quiet=True,
                theme=theme(),
                css=css(),
                footer_links=[],
                max_file_size=MAX_UPLOAD,
                run_history=False,
                enable_monitoring=False,
                mcp_server=False,
                ssr_mode=False,
                **access.launch_options(),
            )
    except OSError as error:
        raise UserError(f"{host}:{port} is in use or not allowed. Choose another port with --server-port.") from error
    page.app.include_router(routes.router(app), include_in_schema=False)  # only now, since launching makes a new app
    urls = [url for url in (page.local_url, page.share_url) if url]
    print(f"Reelwright is at {' and '.join(urls)}", flush=True)
    if share and not page.share_url:
        print("The public link could not be opened. Check the connection, or use --listen.", flush=True)
    if open_browser:  # only now, since a browser that starts inherits the proxy variables
        webbrowser.open(urls[-1])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # treat SIGTERM like Ctrl+C: a shutdown, not a crash
    with app.supervisor:
        page.block_thread()
