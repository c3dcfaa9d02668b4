"""What a download does when the network, the hub or the disk misbehaves."""

import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub._local_folder import get_local_download_paths
from safetensors.numpy import save
from stand_in_hub import COMMIT, StandInHub

from shared.errors import Cancelled, UserError
from shared.monitor import Monitor
from shared.weights.containers import UnreadableFile
from shared.weights.hub import DOWNLOADING, HubSource, check_or_repair, download, room_warning
from shared.weights.hub_client import extended_form

NAME = "vae/weights.safetensors"
WEIGHTS = save({"weight": np.arange(2**15, dtype=np.float32)})
FILES = {NAME: WEIGHTS, "vae/config.json": b'{"z_dim": 16}'}
SOURCE = HubSource("me/model", "vae", ("vae/*",), bytes=10**6)
CHUNK = 2**12


@pytest.fixture
def hub(isolated, monkeypatch, tmp_path):
    hub = StandInHub()
    hub.repos[SOURCE.repo] = dict(FILES)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", CHUNK)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr("huggingface_hub.file_download.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr("shared.weights.hub.MB", 1000)
    yield hub
    hub.close()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "Mes modèles [2]"


def contents(folder):
    return {name: (folder / SOURCE.repo / name).read_bytes() for name in FILES}


def starts(hub):
    return [start for name, start in hub.transfers if name == NAME]


def stop_partway(hub, folder):
    hub.faults[NAME] = ["cut", "refuse"]
    with pytest.raises(UserError, match=f'"{NAME}" from me/model stopped'):
        download([SOURCE], folder, Monitor())
    assert not SOURCE.is_on_disk(folder)


@pytest.mark.parametrize("name", FILES)
def test_wrong_bytes_of_the_right_length_are_fetched_again(hub, folder, name):
    hub.faults[name] = ["flip"]
    monitor = Monitor()
    download([SOURCE], folder, monitor)
    assert contents(folder) == FILES
    assert monitor.notices == [f'"{name}" arrived damaged, so it is downloaded again.']


def test_a_hub_that_keeps_serving_wrong_bytes_is_reported_and_nothing_is_kept(hub, folder):
    hub.faults[NAME] = ["flip"] * 2
    with pytest.raises(UserError, match="arrived twice with another checksum"):
        download([SOURCE], folder, Monitor())
    assert (SOURCE.is_on_disk(folder), SOURCE.files_in(folder)) == (False, set())


def test_a_download_whose_header_went_bad_counts_as_missing_and_only_that_file_is_fetched(hub, folder):
    download([SOURCE], folder, Monitor())
    (folder / SOURCE.repo / NAME).write_bytes(bytes(len(WEIGHTS)))
    assert (SOURCE.is_on_disk(folder), SOURCE.bytes_to_fetch(folder)) == (False, len(WEIGHTS))
    hub.transfers.clear()
    download([SOURCE], folder, Monitor())
    assert (contents(folder), hub.transfers) == (FILES, [(NAME, 0)])


def test_a_file_that_the_system_fails_to_read_is_not_taken_for_damaged(hub, folder, monkeypatch):
    def fail(file=Path("a")):
        raise UnreadableFile.of(file, OSError(5, "Input/output error"))

    download([SOURCE], folder, Monitor())
    monkeypatch.setattr("shared.weights.containers.read_container", fail)
    hub.requests.clear()
    assert SOURCE.is_on_disk(folder)
    with pytest.raises(UnreadableFile):
        check_or_repair(fail, SOURCE, folder, Monitor())
    assert hub.requests == []


def test_a_part_that_fails_its_check_is_repaired_if_it_differs_from_the_hubs(hub, folder):
    config = folder / SOURCE.repo / "vae/config.json"

    def check():
        if config.read_bytes() != FILES["vae/config.json"]:
            raise UserError("It has another z_dim.")

    download([SOURCE], folder, Monitor())
    config.write_bytes(b'{"z_dim": 17}')
    check_or_repair(check, SOURCE, folder, Monitor())
    assert contents(folder) == FILES

    config.write_bytes(b'{"z_dim": 17}')
    hub.repos.clear()
    with pytest.raises(UserError, match=r"another z_dim.*cannot be had"):
        check_or_repair(check, SOURCE, folder, Monitor())


def test_a_download_that_stopped_goes_on_within_its_file(hub, folder):
    stop_partway(hub, folder)
    kept = len(WEIGHTS) * 3 // 4 // CHUNK * CHUNK
    assert SOURCE.bytes_to_fetch(folder) == sum(map(len, FILES.values())) - kept
    download([SOURCE], folder, Monitor())
    assert (contents(folder), starts(hub)) == (FILES, [0, kept])
    assert not list(folder.glob(".partial/*"))


def test_only_the_rest_needs_room(hub, folder, monkeypatch):
    stop_partway(hub, folder)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=len(WEIGHTS) // 2))
    assert room_warning([SOURCE], folder) is None
    download([SOURCE], folder, Monitor())
    assert contents(folder) == FILES


def test_a_mirror_that_cannot_resume_still_gives_the_right_file(hub, folder):
    stop_partway(hub, folder)
    hub.honours_ranges = False
    download([SOURCE], folder, Monitor())
    assert (contents(folder), starts(hub)) == (FILES, [0, 0])


def test_a_file_that_changed_on_the_hub_is_not_joined_to_the_old_one(hub, folder):
    stop_partway(hub, folder)
    hub.repos[SOURCE.repo][NAME] = save({"weight": np.ones(2**15, dtype=np.float32)})
    download([SOURCE], folder, Monitor())
    assert (contents(folder), starts(hub)) == (hub.repos[SOURCE.repo], [0, 0])
    assert not list(folder.glob(".partial/*"))


@pytest.mark.parametrize("stop", [Cancelled, KeyboardInterrupt])
def test_a_stalled_download_can_be_stopped_and_keeps_what_it_has(hub, folder, stop):
    seen = []

    def on_progress(stage, done, total):
        if stage == DOWNLOADING:
            seen.append((done, total))
        if hub.faults and done > 90:
            raise stop

    hub.faults[NAME] = ["stall"]
    with pytest.raises(stop):
        download([SOURCE], folder, Monitor(on_progress=on_progress))
    assert starts(hub) == [0]  # it did not wait for the library to time out and try again
    hub.faults.clear()
    download([SOURCE], folder, Monitor(on_progress=on_progress))
    assert (contents(folder), starts(hub)[1] > 90_000) == (FILES, True)
    assert (seen, seen[0], seen[-1]) == (sorted(seen), (0, 132), (132, 132))


def test_a_file_too_large_for_plain_http_is_fetched_and_checked_too(hub, folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", 1000)
    served = iter([WEIGHTS[:-1] + b"?", WEIGHTS])

    def through_xet(url, stream, **options):
        stream.write(next(served) if url.endswith(NAME) else FILES["vae/config.json"])

    monkeypatch.setattr("huggingface_hub.file_download.http_get", through_xet)
    download([SOURCE], folder, Monitor())
    assert contents(folder) == FILES


def test_cancel_ends_a_stalled_transfer_from_xet(hub, folder, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", 1000)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # only the stand-in is called
    hub.stalled_route = "xet"
    before = set(threading.enumerate())
    with pytest.raises(Cancelled):
        download([SOURCE], folder, Monitor(is_cancelled=hub.is_stalling.is_set))
    for thread in set(threading.enumerate()) - before:
        if thread.name.endswith("(run)"):
            thread.join(10)
            assert not thread.is_alive()
    assert not list(folder.glob(".partial/*/*"))


def test_a_listing_that_stalls_times_out(hub, folder, monkeypatch):
    hub.stalled_route = "listing"
    monkeypatch.setattr("shared.weights.hub_client.LISTING_SECONDS", 0.5)
    with pytest.raises(UserError, match=r"me/model cannot be had from .*timed out"):
        download([SOURCE], folder, Monitor())


def test_a_listing_that_stalls_can_be_cancelled(hub, folder):
    hub.stalled_route = "listing"
    with pytest.raises(Cancelled):
        download([SOURCE], folder, Monitor(is_cancelled=hub.is_stalling.is_set))


def test_an_unfinished_file_has_a_short_path_whatever_its_name(hub, folder):
    stop_partway(hub, folder)
    [partial] = SOURCE.files_in(folder)
    assert len(str(partial.relative_to(folder))) == 42


def test_the_librarys_leftovers_are_removed_and_one_that_cannot_be_blocks_nothing(hub, folder, monkeypatch):
    leftovers = get_local_download_paths(folder / SOURCE.repo, NAME).incomplete_path("etag").parent
    stuck = leftovers / f"{'a' * 200}.incomplete"
    for file in (stuck, leftovers / "b.etag.1234.incomplete"):
        file.touch()
    unlink = Path.unlink

    def unlink_as_on_windows(path, **options):
        if path == stuck:
            raise FileNotFoundError(3, "The system cannot find the path specified")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_as_on_windows)
    download([SOURCE], folder, Monitor())
    assert (contents(folder), list(leftovers.glob("*.incomplete"))) == (FILES, [stuck])


@pytest.mark.parametrize(
    ("path", "extended"),
    [(r"C:\Users\Zoë", r"\\?\C:\Users\Zoë"), (r"\\nas\ai\wan", r"\\?\UNC\nas\ai\wan"), (r"\\?\D:\a", r"\\?\D:\a")],
)
def test_the_form_in_which_windows_deletes_long_paths(path, extended):
    assert extended_form(path) == extended


def test_a_renamed_repo_is_followed_and_its_files_keep_their_place(hub, folder):
    hub.renamed[SOURCE.repo] = "company/Model-2"
    hub.repos["company/Model-2"] = hub.repos.pop(SOURCE.repo)
    stop_partway(hub, folder)
    download([SOURCE], folder, Monitor())
    assert (contents(folder), SOURCE.is_on_disk(folder), starts(hub)[1] > 0) == (FILES, True, True)


@pytest.mark.parametrize(
    ("cached", "expected_starts"), [(WEIGHTS, []), (bytes(len(WEIGHTS)), [0])], ids=["good", "bad"]
)
def test_a_good_copy_in_the_librarys_cache_spares_the_download(hub, folder, tmp_path, cached, expected_starts):
    file = tmp_path / "hub-cache/models--me--model/snapshots" / COMMIT / NAME
    file.parent.mkdir(parents=True)
    file.write_bytes(cached)
    download([SOURCE], folder, Monitor())
    assert (contents(folder), starts(hub)) == (FILES, expected_starts)


def test_a_listed_name_cannot_leave_the_folder(hub, folder):
    hub.repos[SOURCE.repo] |= {"vae/../../../../out.json": b"{}", r"vae/..\..\out.json": b"{}"}
    download([SOURCE], folder, Monitor())
    assert sorted(name for name, _ in hub.transfers) == sorted(FILES)


def test_a_download_folder_that_is_a_file_is_named(hub, folder):
    folder.touch()
    with pytest.raises(UserError, match=r"cannot be saved in .*modèles.*--download-dir"):
        download([SOURCE], folder, Monitor())
