from pathlib import Path

import pytest

from reelwright import Runner, Settings
from reelwright.output import read_job
from reelwright.settings import load_settings, settings_file

gradio_client = pytest.importorskip("gradio_client")


@pytest.fixture
def client(tmp_path, monkeypatch):
    from reelwright.ui.page import build_page

    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    page = build_page(Runner(Settings(device="cpu")))
    _, url, _ = page.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
    client = gradio_client.Client(url, verbose=False, analytics_enabled=False, download_files=tmp_path / "fetched")
    yield client
    client.close()
    page.close()


def test_the_page_saves_a_setting_makes_a_video_and_serves_nothing_else(client, grey_engine):
    import httpx

    client.predict("sdpa", api_name="/save_attention")
    assert load_settings().attention == "sdpa"

    video, notices = client.predict("a <b>red</b> circle", "demo", api_name="/generate")
    job = read_job(Path(video))
    assert (job.prompt, job.attention) == ("a <b>red</b> circle", "sdpa")
    assert "not Wan's" in notices

    video, notices = client.predict(" ", "demo", api_name="/generate")
    assert video is None
    assert "no prompt" in notices

    private = Path("outputs/private.txt").absolute()
    private.write_text("mine")
    for file in (settings_file(), private):
        assert httpx.get(f"{client.src}gradio_api/file={file}").status_code == 403
