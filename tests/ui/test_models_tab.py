"""The Models tab without a browser. The only hub is a stand-in on loopback."""

import json
from pathlib import Path

import pytest
from markupsafe import escape
from model_files import FINETUNE, HIGH, ID, LOW, TRANSFORMER, publish_tiny, write_comfyui
from processes import until

from reelwright import Job, UserError
from reelwright.catalogue.networks import NETWORKS
from reelwright.job.files import preset_files
from reelwright.job.settings import Settings, load_settings
from reelwright.ui.app_state import AppState
from reelwright.ui.models import views
from reelwright.ui.models.installs import find_installs
from reelwright.ui.models.manager import ModelManager
from tests.catalogue.stand_in_hub import StandInHub

LICENSED = "minimax-h3"


@pytest.fixture
def manager():
    return ModelManager(AppState(Settings(device="cpu"), is_remote=False))


@pytest.fixture
def hub(monkeypatch):
    hub = StandInHub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    yield hub
    hub.close()


@pytest.fixture
def own_preset(home):
    (home / "presets").mkdir(parents=True, exist_ok=True)
    (home / "presets/mine.json").write_text(json.dumps({"model": "demo", "steps": 3}))
    return "mine"


def ended(manager, name):
    until(lambda: not manager.is_busy(name))
    return manager.activities[name]


def test_a_model_is_downloaded_cancelled_downloaded_again_and_removed(manager, hub, tiny_wan):
    publish_tiny(hub, tiny_wan)
    hub.faults[TRANSFORMER] = ["stall"]
    manager.download(ID)
    until(hub.is_stalling.is_set)
    manager.download(ID)  # a second click
    assert "<progress" in views.tray(manager) and hub.fetched().count(Path(TRANSFORMER).name) == 1
    manager.cancel(ID)
    assert ended(manager, ID).was_cancelled and views.tray(manager) == ""

    manager.download(ID)
    assert ended(manager, ID).error is None
    assert {part.state for part in manager.item(ID).parts} == {"downloaded"}

    id = manager.app.submit(Job(model=ID, prompt="a cat"))
    with pytest.raises(UserError, match=f"Job {id} in the queue needs {ID}"):
        manager.remove(ID)
    manager.app.queue.cancel(id)
    removal = manager.removal(ID)
    assert removal.bytes == sum(part.bytes for part in manager.item(ID).parts)
    manager.remove(ID)
    assert ended(manager, ID).error is None
    assert not any(file.exists() for file in removal.files) and not manager.item(ID).is_complete


def test_everything_bundled_is_listed_with_its_size(manager):
    items = manager.inventory().items
    assert {item.name: item.error for item in items if item.error} == {}
    assert [item.name for item in items if not item.to_fetch] == ["demo"]
    for name, network in NETWORKS.items():  # so removing one deletes what downloading it fetched
        places = [source.location(manager.app.settings.downloads) for source in network.sources]
        assert [part.path for part in manager.item(name).parts] == places


@pytest.mark.parametrize("name", [ID, "rife"])
def test_a_failed_download_names_the_button_and_no_flag(manager, hub, name):
    manager.download(name)
    error = ended(manager, name).error
    assert "Press Download again" in error and " --" not in error
    assert escape(error) in views.tray(manager)
    manager.dismiss(name)
    assert views.tray(manager) == ""


def test_nothing_of_a_model_is_fetched_before_its_licence_is_accepted(manager, hub):
    licence = manager.item(LICENSED).licence
    asked = views.licence_question(manager.item(LICENSED), is_remote=False)
    assert escape(licence.warning) in asked and licence.url in asked and "accept-licence" in asked
    assert "accept-licence" not in views.licence_question(manager.item(LICENSED), is_remote=True)
    of_the_model = [item.name for item in manager.inventory().items if "h3" in item.name]
    for name in of_the_model:
        with pytest.raises(UserError, match="licence to accept first"):
            manager.download(name)
    assert LICENSED in of_the_model and (hub.requests, load_settings().accept_licences) == ([], ())

    manager.accept_licence(LICENSED)
    assert load_settings().accept_licences == (licence.id,)
    manager.download(LICENSED)
    ended(manager, LICENSED)
    assert "MiniMax-H3" in hub.requests[0][1]


def test_an_added_folder_says_what_it_holds_and_its_checkpoints_can_be_chosen(manager):
    folder = write_comfyui(Path("Mes modèles [2]/ComfyUI").absolute())
    before = manager.item("wan2.2-i2v-a14b").to_fetch
    assert views.found_in(manager.add_folder(f' "{folder}" ')) == "Found 3 checkpoints, 1 LoRA."
    assert load_settings().model_folders == (str(folder),)

    after = manager.item("wan2.2-i2v-a14b")
    assert [part.path.name for part in after.parts if part.state == "found"] == [HIGH, LOW]
    assert after.to_fetch < before - 50e9 and not after.removable
    listing = views.files(manager)
    assert [f"Use: {escape(name)}" in listing for name in (FINETUNE, HIGH, LOW)] == [True, True, False]

    manager.drop_folder(str(folder))
    assert (load_settings().model_folders, views.files(manager)) == ((), "")
    assert len(list(folder.rglob("*.safetensors"))) == 4


def test_a_mistyped_folder_is_not_saved_and_an_empty_or_unplugged_one_is_named(manager):
    Path("disk").mkdir()
    for typed, cause in {"dsik": '"dsik" is not a folder', " ": "Type or paste"}.items():
        with pytest.raises(UserError, match=cause):
            manager.add_folder(typed)
    assert "model_folders" not in load_settings().model_fields_set
    assert views.found_in(manager.add_folder("disk")).startswith("No weights")
    Path("disk").rmdir()
    manager.refresh()
    assert "Is its disk connected?" in views.folders(manager)


def test_installs_are_found_where_people_put_them(tmp_path, monkeypatch):
    user = tmp_path / "user"
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(user))
    monkeypatch.setattr("psutil.disk_partitions", list)
    installs = {
        "Wan2GP": "ckpts",
        "Documents/ComfyUI": "models",
        "Downloads/ComfyUI_windows_portable": "ComfyUI/models",
        "pinokio/api/wan.git": "app/ckpts",
    }
    for install, weights in (installs | {"comfy chairs": "photos", "Documents/other": "models"}).items():
        (user / install / weights).mkdir(parents=True)
    (user / "ComfyUI.zip").touch()
    assert find_installs() == [user / install for install in installs]


def test_only_a_saved_preset_can_be_deleted(manager, own_preset):
    with pytest.raises(UserError, match="not a preset that you saved"):
        manager.delete_preset("lightning-i2v")
    for name in ("../settings", str(preset_files()[own_preset])):
        with pytest.raises(UserError, match="is not listed"):
            manager.delete_preset(name)
    manager.delete_preset(own_preset)
    assert own_preset not in preset_files() and "lightning-i2v" in preset_files()


def test_a_shared_page_deletes_nothing_changes_no_folder_and_shows_none(own_preset, tmp_path):
    folder = write_comfyui(tmp_path / "ComfyUI")
    manager = ModelManager(AppState(Settings(device="cpu", model_folders=[folder]), is_remote=True))
    refused = [
        (manager.remove, ID),
        (manager.removal, ID),
        (manager.accept_licence, ID),
        (manager.delete_preset, own_preset),
        (manager.drop_folder, str(folder)),
        (manager.add_folder, str(folder)),
        (manager.add_folder, "absent"),
    ]
    for action, name in refused:
        with pytest.raises(UserError, match="while the page is shared"):
            action(name)
    with pytest.raises(UserError, match="is not listed"):
        manager.download(str(folder / "models/diffusion_models" / HIGH))
    shown = "".join(view(manager) for view in (views.catalogue, views.folders, views.files))
    assert HIGH in shown and str(tmp_path) not in shown and "ask-delete-preset" not in shown
    assert own_preset in preset_files()
