"""`download`, `models --remove`, and the download folder."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from published import publish
from safetensors.torch import save
from stand_in_hub import StandInHub

import reelwright
from reelwright.catalogue.definition import bundled_files, finetunes_folder
from reelwright.catalogue.downloads import bytes_on_disk, folder_change_notice
from reelwright.catalogue.model import find_model
from reelwright.cli.main import commands
from reelwright.job.files import preset_files
from reelwright.job.settings import CardSettings, Settings, load_settings, save_settings
from reelwright.plan.machine import read_machine
from reelwright.queue.lease import Lease
from reelwright.queue.store import Queue
from reelwright.queue.worker import QueueWorker
from reelwright.runner import Runner
from shared.folders import default_downloads
from tests.measures import manifest
from tools.hollow import write_hollow

ID = "wan2.1-t2v-1.3b"
TRANSFORMER = "wan2.1_t2v_1.3B_fp16.safetensors"
JOB = {"prompt": "a cat", "model": ID, "size": "32x32", "frames": 5, "steps": 2}
GENERATE = ["generate", *(f"--{key}={value}" for key, value in JOB.items())]
DOWNLOAD = ["download", "--device", "cpu"]
# By repo: the names of the receipts that release e75f009 wrote for this model, and how their files' names start.
RECEIPTS_OF_THE_RELEASE = {
    "Comfy-Org/Wan_2.1_ComfyUI_repackaged": {"ac5a9dda15df8507": "split_files/"},
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": {"d38856e306a5297d": "text_encoder/"},
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": {"22ce2193152437b4": "tokenizer/tokenizer", "505ac815fd7b6406": "vae/"},
}
LORA = save(
    {"blocks.0.self_attn.q.lora_A.weight": torch.zeros(2, 64), "blocks.0.self_attn.q.lora_B.weight": torch.zeros(64, 2)}
)


@pytest.fixture
def hub(isolated, monkeypatch, tiny_wan, grey_renderer):
    hub = StandInHub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    publish(hub, ID, tiny_wan, "fp32")
    hub.repos["me/loras"] = {"fast.safetensors": LORA}
    yield hub
    hub.close()


@pytest.fixture
def preset(home):
    (home / "presets").mkdir(parents=True)
    lora = {"repo": "me/loras", "path": "fast.safetensors", "bytes": 10**9}
    (home / "presets/Fast.json").write_text(json.dumps({"model": ID, "loras": [lora]}))
    return "fast"


def text_of(*arguments):
    result = CliRunner().invoke(commands, list(arguments), catch_exceptions=False)
    return result.exit_code, result.output


def files_in(folder):
    return {file for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock"}


def transformer_bytes(hub):
    return next(data for files in hub.repos.values() for name, data in files.items() if name.endswith(TRANSFORMER))


def add_finetune(hub):
    """A second model, with a transformer of its own and the other parts in common."""
    hub.repos["me/harbour"] = {"harbour.safetensors": transformer_bytes(hub)}
    source = {"repo": "me/harbour", "path": "harbour.safetensors", "bytes": 1000}
    (finetunes_folder() / "harbour.json").write_text(json.dumps({"base": ID, "sources": {"transformer": source}}))


def test_after_a_presets_download_its_job_needs_no_network(cli, hub, preset):
    assert cli(*DOWNLOAD, preset)[0] == 0
    assert {TRANSFORMER, "fast.safetensors"} <= set(hub.fetched())
    hub.requests.clear()
    status, [line] = cli(*GENERATE, "--preset", preset)
    assert (status, line["error"]) == (0, None)
    assert text_of(*DOWNLOAD, preset) == (0, "fast is on disk for precision fp32, and needs no network.\n")
    assert hub.requests == []


@pytest.mark.parametrize("card", ["rtx3060", "rtx4070"])
def test_it_would_fetch_what_the_job_would(cli, monkeypatch, card):
    settings = CardSettings(card=card)
    monkeypatch.setattr("reelwright.cli.downloading.read_machine", lambda _: read_machine(settings))
    Image.new("RGB", (64, 64)).save("a.png")
    for flags in ({}, {"precision": "bf16"}):
        job = reelwright.Job(prompt="a", preset="lightning-i2v", image="a.png", size="480x480", **flags)
        wanted = [source.path for source in Runner(settings).prepare(job).model.missing_sources()]
        _, [line] = cli("download", "lightning-i2v", "--dry-run", *(f"--{key}={value}" for key, value in flags.items()))
        assert [each["path"] for each in line["downloads"]] == wanted
        assert sum("fp8" in path for path in wanted) == (0 if flags else 2)
        assert sum("lora" in path for path in wanted) == 2


def test_every_bundled_model_and_preset_can_be_named_and_a_dry_run_writes_nothing(cli):
    for name in [*bundled_files(), *preset_files()]:
        status, [line] = cli(*DOWNLOAD, name.upper(), "--dry-run", "--accept-licence", "minimax-h3")
        assert (status, line["download_bytes"] > 0) == (0, line["model"] != "demo"), name
        assert not any("blank.png" in notice or "shape of" in notice for notice in line["notices"])
    assert not default_downloads().exists()


def test_a_file_is_taken_for_a_preset_or_a_model_by_its_contents(cli):
    Path("Mon modèle.JSON").write_text(json.dumps({"base": ID}), encoding="utf-8-sig")
    Path("mine.toml").write_text('model = "wan2.2-ti2v-5b"')
    models = [cli(*DOWNLOAD, name, "--dry-run")[1][0]["model"] for name in ("Mon modèle.JSON", "mine.toml")]
    assert models == [str(Path("Mon modèle.JSON").absolute()), "wan2.2-ti2v-5b"]


def test_a_checkpoint_in_a_model_folder_can_be_named(cli):
    file = write_hollow(Path("Comfy/harbour.safetensors").absolute(), manifest(f"{ID}.original")["tensors"])
    _, [line] = cli(*DOWNLOAD, "harbour", "--model-folder", "Comfy", "--dry-run")
    assert line["model"] == str(file)
    assert line["downloads"] and TRANSFORMER not in str(line["downloads"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["download", "lightning-i2w"], "lightning-i2v"),
        (["download", ID, "--model", "demo"], "only with a preset"),
        (["download", ID, "--precision", "fp9"], "fp8"),
        (["download", ID, "--verify", "--dry-run"], "only one"),
        (["models", "--remove", "wan2.1-t2v-1.3"], ID),
        (["models", "--remove", "."], "only their downloads"),
        (["models", "--dry-run"], "belongs to --remove"),
    ],
)
def test_bad_input_is_refused_with_a_way_out(arguments, message):
    status, text = text_of(*arguments)
    assert status != 0
    assert message in text


def test_the_users_own_files_are_neither_fetched_nor_removed(cli, hub):
    owned = Path("ComfyUI/models/diffusion_models") / TRANSFORMER
    owned.parent.mkdir(parents=True)
    owned.write_bytes(transformer_bytes(hub))
    assert cli(*DOWNLOAD, ID, "--model-folder", "ComfyUI")[0] == 0
    assert TRANSFORMER not in hub.fetched()
    beside_ours = find_model(ID).locations["vae"] / "my notes.txt"
    beside_ours.write_text("mine")
    assert cli("models", "--remove", ID, "--model-folder", "ComfyUI")[0] == 0
    assert (files_in(default_downloads()), owned.read_bytes()) == ({beside_ours}, transformer_bytes(hub))


def test_verify_mends_wrong_bytes_that_no_header_shows(cli, hub):
    cli(*DOWNLOAD, ID)
    file = find_model(ID).locations["transformer"]
    file.write_bytes(transformer_bytes(hub)[:-2] + b"??")
    hub.transfers.clear()
    assert cli(*DOWNLOAD, ID, "--verify")[0] == 0
    assert (file.read_bytes(), hub.fetched()) == (transformer_bytes(hub), [TRANSFORMER])


def test_a_job_goes_on_with_a_folder_that_is_half_downloaded(cli, hub):
    hub.faults["vae/diffusion_pytorch_model.safetensors"] = ["refuse"]
    assert "goes on" in cli(*GENERATE)[1][0]["error"]
    assert cli(*GENERATE)[1][0]["error"] is None


@pytest.mark.parametrize("name", [TRANSFORMER, "diffusion_pytorch_model.safetensors", "fast.safetensors"])
def test_a_job_fetches_a_download_with_a_bad_header_again(cli, hub, preset, name):
    cli(*DOWNLOAD, preset)
    [file] = default_downloads().rglob(name)
    whole = file.read_bytes()
    file.write_bytes(b"<html>" + whole[6:])
    hub.transfers.clear()
    assert cli(*GENERATE, "--preset", preset)[1][0]["error"] is None
    assert (file.read_bytes(), hub.fetched()) == (whole, [name])


def test_removing_keeps_what_another_downloaded_model_needs_and_says_so(cli, hub):
    add_finetune(hub)
    for id in (ID, "harbour"):
        cli(*DOWNLOAD, id)
    before = files_in(default_downloads())
    _, [planned] = cli("models", "--remove", ID, "--dry-run")
    assert (planned["freed_bytes"], files_in(default_downloads())) == (len(transformer_bytes(hub)), before)
    assert {part["path"]: part["needed_by"] for part in planned["kept"]} == {
        part: ["harbour"] for part in ("text_encoder", "tokenizer", "vae")
    }

    status, text = text_of("models", "--remove", ID.upper())
    assert (status, text.count(" for harbour.")) == (0, 3)
    assert find_model("harbour").download_bytes() == 0
    assert [Path(source.path).name for source in find_model(ID).missing_sources()] == [TRANSFORMER]

    on_disk = bytes_on_disk(find_model("harbour"))
    _, [last] = cli("models", "--remove", "harbour")
    assert (last["freed_bytes"], last["kept"], files_in(default_downloads())) == (on_disk, [], set())
    assert "Nothing was downloaded" in text_of("models", "--remove", "harbour")[1]


def test_removing_a_preset_frees_only_its_loras(cli, hub, preset):
    cli(*DOWNLOAD, preset)
    assert cli("models", "--remove", preset)[1][0]["freed_bytes"] == len(LORA)
    assert find_model(ID).download_bytes() == 0


def test_an_unfinished_download_counts_on_disk_and_is_removed(cli, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 2**12)
    monkeypatch.setattr("huggingface_hub.file_download.time", SimpleNamespace(sleep=lambda seconds: None))
    hub.faults[f"split_files/diffusion_models/{TRANSFORMER}"] = ["cut", "refuse"]
    assert text_of(*DOWNLOAD, ID)[0] == 1
    assert 0 < bytes_on_disk(find_model(ID)) < len(transformer_bytes(hub))
    cli("models", "--remove", ID)
    assert files_in(default_downloads()) == set()


def test_a_download_folder_that_links_to_the_default_one_counts_once(cli, hub):
    cli(*DOWNLOAD, ID)
    Path("link").symlink_to(default_downloads())
    assert bytes_on_disk(find_model(ID, Settings(download_dir="link"))) == bytes_on_disk(find_model(ID))


def from_the_command_line(cli):
    cli(*GENERATE)


def from_python(cli):
    reelwright.generate(reelwright.Job(**JOB))


def from_the_queue(cli):
    queue = Queue()
    queue.add(reelwright.Job(**JOB), [])
    lease = Lease(queue, "worker")
    QueueWorker(lease, load_settings()).run(lease.claim())


@pytest.mark.parametrize("run", [from_the_command_line, from_python, from_the_queue])
def test_the_saved_download_folder_is_used(cli, hub, run):
    save_settings(download_dir="Big disk/wan", device="cpu")
    run(cli)
    assert find_model(ID, load_settings()).download_bytes() == 0
    assert any(Path("Big disk/wan").rglob(TRANSFORMER))
    assert not default_downloads().exists()


def test_the_flag_reaches_ray_workers_as_an_absolute_path(monkeypatch):
    from reelwright.cluster.worker import ClusterWorker

    def pool(count, flags, *_):
        raise reelwright.UserError(f"Uses {ClusterWorker(flags, 1, None).runner.settings.download_dir}.")

    monkeypatch.setattr("reelwright.cli.ray_flags.connected", lambda address: nullcontext({}))
    monkeypatch.setattr("reelwright.cluster.pool.WorkerPool", pool)
    _, text = text_of("batch", "jobs.json", "--ray", "local", "--device", "cpu", "--download-dir", "big")
    assert f"Uses {Path('big').absolute()}." in text


def test_what_lies_in_the_default_folder_is_still_used_and_can_be_removed(cli, hub, preset):
    cli(*DOWNLOAD, ID)
    save_settings(download_dir="big")
    hub.transfers.clear()
    assert cli(*GENERATE, "--preset", preset)[1][0]["error"] is None
    assert (hub.fetched(), Path("big/me/loras/fast.safetensors").is_file()) == (["fast.safetensors"], True)
    cli("models", "--remove", ID, "--remove", preset)
    assert files_in(default_downloads()) | files_in("big") == set()


def test_a_change_of_folder_says_what_becomes_of_the_old_one_and_moving_it_works(cli, hub):
    big = Path("big").absolute()
    assert folder_change_notice(default_downloads(), big) is None
    cli(*DOWNLOAD, ID)
    assert "still used" in folder_change_notice(default_downloads(), big)
    shutil.move(default_downloads(), big)
    assert find_model(ID, Settings(download_dir="big")).download_bytes() == 0
    assert "Move the contents" in folder_change_notice(big, Path("bigger"))


def test_files_as_release_e75f009_left_them_need_no_network(cli, hub):
    for repo, receipts in RECEIPTS_OF_THE_RELEASE.items():
        for key, prefix in receipts.items():
            files = {name: data for name, data in hub.repos[repo].items() if name.startswith(prefix)}
            receipt = json.dumps({name: len(data) for name, data in files.items()}).encode()
            for name, data in (files | {f".receipts/{key}.json": receipt}).items():
                file = default_downloads() / repo / name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
    for flags in ([], ["--download-dir", "big"]):
        assert cli(*GENERATE, *flags)[1][0]["error"] is None
    assert hub.requests == []


@pytest.mark.parametrize("command", [GENERATE, [*DOWNLOAD, ID]])
def test_a_dry_run_warns_of_a_download_larger_than_the_free_disk(cli, monkeypatch, command):
    def warnings(free):
        monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=free))
        _, [line] = cli(*command, "--dry-run", "--download-dir", "not/made/yet")
        return [notice for notice in line["notices"] if "does not fit on the disk" in notice]

    [warning] = warnings(14 * 10**9)
    assert all(words in warning for words in ("14.8 GB", "14.0 GB is free", "--download-dir"))
    assert warnings(15 * 10**9) == []
