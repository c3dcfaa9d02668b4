"""Starting the page on machines as people have them, and logging in and out. Nothing here leaves loopback."""

import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import MagicMock

import gradio as gr
import httpx
import numpy as np
import pytest
from gradio import processing_utils

from reelwright.job.settings import Settings
from reelwright.ui import app as ui
from reelwright.ui.app_state import AppState
from reelwright.ui.events import video_player
from reelwright.ui.page import build_page
from shared.media.video import write_mp4


@pytest.fixture
def serve(home, monkeypatch):
    """Really serves a page with only a video player, and no worker. Returns the page."""
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if "proxy" not in key.lower()})
    monkeypatch.setattr(processing_utils, "ffmpeg_installed", processing_utils.ffmpeg_installed)
    monkeypatch.setattr(ui.signal, "signal", MagicMock())
    monkeypatch.setattr("reelwright.ui.app_state.Supervisor", MagicMock())
    with gr.Blocks(analytics_enabled=False) as page:
        page.player = video_player("player", 100)
    page.block_thread = MagicMock()
    monkeypatch.setattr(ui, "build_page", lambda app: page)

    def serve(host="127.0.0.1", **options):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        ui.serve(Settings(device="cpu"), host, port, **options)
        return page

    yield serve
    page.close(verbose=False)


@pytest.mark.parametrize(("name", "scheme"), [("http_proxy", "http"), ("ALL_PROXY", "socks5"), ("all_proxy", "socks")])
def test_the_page_starts_beside_a_proxy_and_leaves_it_for_downloads(serve, name, scheme):
    with socket.socket() as proxy:  # bound but not listening, so it refuses whatever is sent through it
        proxy.bind(("127.0.0.1", 0))
        os.environ |= {name: f"{scheme}://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": "studio.example"}
        page = serve()
    assert httpx.get(page.local_url, trust_env=False).is_success
    assert os.environ["no_proxy"] == "studio.example" and name in os.environ


def has_ipv6_loopback():
    with suppress(OSError), socket.socket(socket.AF_INET6) as probe:
        probe.bind(("::1", 0))
        return True
    return False


@pytest.mark.skipif(not has_ipv6_loopback(), reason="needs IPv6")
def test_the_page_is_served_on_the_ipv6_loopback_without_a_password(serve):
    page = serve("::1")
    assert page.local_url.startswith("http://[::1]:")
    assert httpx.get(f"{page.local_url}config", trust_env=False).is_success


def test_a_video_is_shown_with_ffmpeg_on_the_path_but_no_ffprobe(serve, tmp_path):
    (tmp_path / ("ffmpeg.exe" if os.name == "nt" else "ffmpeg")).touch(mode=0o755)
    os.environ["PATH"] = str(tmp_path)
    write_mp4(Path("clip.mp4"), [np.zeros((16, 16, 3), np.uint8)], (16, 16), 16, "")
    assert processing_utils.ffmpeg_installed()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processing_utils, "FFprobe", MagicMock(side_effect=FileNotFoundError))
        assert serve().player.postprocess("clip.mp4").orig_name == "clip.mp4"


def test_a_capitalised_name_logs_in_and_logging_out_leaves_the_others_in(serve):
    url = serve(password="harbour").local_url
    with ExitStack() as stack:
        phone, laptop = (stack.enter_context(httpx.Client(base_url=url, trust_env=False)) for _ in range(2))
        for client in (phone, laptop):
            assert client.post("login", data={"username": "Reelwright ", "password": "harbour"}).is_success
        phone.get("logout?all_session=false")
        assert (phone.get("config").status_code, laptop.get("config").status_code) == (401, 200)


def test_a_shared_page_links_to_the_log_out():
    page = build_page(AppState(Settings(device="cpu"), is_remote=True))
    [link] = [block.value for block in page.blocks.values() if block.elem_id == "log-out"]
    assert 'href="logout?all_session=false"' in link
