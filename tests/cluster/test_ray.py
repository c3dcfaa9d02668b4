"""Batches on a real Ray. It is always started by the product's own code, and reaches no other host."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file

from reelwright.catalogue.model import find_model
from reelwright.cli.main import commands
from reelwright.output import read_record
from shared.media.video import write_mp4
from shared.memo import remembering
from tests.finishing.finishing_files import music, probe, upscaler
from tests.measures import read_pngs
from tools.random_weights import random_lora

pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, and signals")

ROOT = Path(__file__).resolve().parents[2]
HERE = "/proc/self/cwd"  # another folder for each process, so such a path is of no use to a worker
TINY = {"model": "demo", "size": "32x32", "frames": 5, "steps": 2, "format": "png"}
ENGINES = ["stand-in", pytest.param("real", marks=pytest.mark.slow)]
HOST = """
import json, os, sys
from reelwright.cluster.connection import connected
with connected("local"):
    import ray
    settings = {key: value for key, value in os.environ.items() if key.startswith("RAY_")}
    print(json.dumps([ray.get_runtime_context().gcs_address, settings]), file=sys.__stdout__, flush=True)
    sys.stdin.read()
"""


def staged(stage):
    (stage / "mode").write_text("stand-in")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "CUDA_"))}
    return kept | {"STAGE": str(stage), "PYTHONPATH": str(Path(__file__).parent / "site"), "OMP_NUM_THREADS": "1"}


class Batches:
    """Runs `batch --ray` in a process of its own."""

    def __init__(self, stage, ray, environment):
        self.stage, self.ray, self.environment = stage, ray, staged(stage) | environment
        self.program = [sys.executable, ROOT / "wgp.py"]

    def mode(self, mode):
        (self.stage / "mode").write_text(mode)

    @contextmanager
    def started(self, jobs, *flags, device="cpu"):
        Path("jobs.json").write_text(json.dumps(jobs))
        command = [*self.program, "batch", *self.ray, "jobs.json", "--json", "--device", device, *flags]
        with (
            Path("stderr").open("w") as log,
            subprocess.Popen(
                command, env=self.environment, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True
            ) as process,
        ):
            try:
                yield process
            finally:
                process.kill()
                print(Path("stderr").read_text())
        assert not (self.stage / "other-hosts").exists()

    def frames_without_ray(self):
        words = ["jobs.json", "--json", "--device", "cpu", "--output-dir", "plain"]
        if (self.stage / "mode").read_text() == "real":  # torch is already imported here
            lines = plain(*words).stdout
        else:
            lines = subprocess.check_output([*self.program, "batch", *words], env=self.environment)
        return frames_by_seed(map(json.loads, lines.splitlines()))

    def __call__(self, jobs, *flags, **options):
        with self.started(jobs, *flags, **options) as process:
            lines = [json.loads(line) for line in process.stdout]
            return process.wait(), lines


@pytest.fixture(autouse=True)
def among_namesakes(tmp_path, monkeypatch):
    """Works in a folder whose `models` and `shared` are not ours."""
    monkeypatch.chdir(tmp_path)
    for name in ("models", "shared"):
        Path(f"{name}.py").write_text("raise SystemExit('imported from the working folder')")


@pytest.fixture
def local(tmp_path):
    return Batches(tmp_path, ["--ray"], {})


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    stage = tmp_path_factory.mktemp("host")
    own = {"REELWRIGHT_HOME": str(stage / "home"), "RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 2}'}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOST], cwd=ROOT, env=staged(stage) | own, **pipes) as process:
        address, settings = json.loads(process.stdout.readline())
        del settings["RAY_OVERRIDE_RESOURCES"]
        yield SimpleNamespace(stage=stage, address=address, settings=settings)


@pytest.fixture
def cluster(host):
    """With another working folder and another home than the batch."""
    return Batches(host.stage, ["--ray", host.address], host.settings)


def plain(*arguments):
    return CliRunner().invoke(commands, ["batch", *arguments], catch_exceptions=False)


def frames_by_seed(lines):
    return {
        line["job"]["seed"]: read_pngs(line["output"]).tobytes() for line in lines if line["job"]["format"] == "png"
    }


def prompts(*texts):
    return [TINY | {"prompt": text} for text in texts]


def wait_for(text):
    for _ in range(1200):
        if text in Path("stderr").read_text():
            return
        time.sleep(0.1)
    pytest.fail(f"The batch never said {text!r}.")


@pytest.mark.parametrize("mode", ENGINES)
def test_eight_jobs_give_a_plain_batchs_frames_though_a_worker_is_killed(local, mode):
    local.mode(mode)
    jobs = [TINY | {"prompt": "a red circle moving left", "steps": 4, "sweep": {"seed": list(range(8))}}]
    with local.started(jobs, "--ray-workers", "2") as process:
        first = process.stdout.readline()
        family = psutil.Process(process.pid).children(recursive=True)
        workers = [one for one in family if one.name().startswith("ray::Actor")]
        listening = [end for one in family for end in one.net_connections() if end.status == psutil.CONN_LISTEN]
        workers[0].kill()
        lines = [json.loads(line) for line in [first, *process.stdout]]
        assert process.wait() == 0
    assert len(workers) == 2
    assert [line["status"] for line in lines] == ["done"] * 8
    assert sum("was lost" in notice for line in lines for notice in line["notices"]) == 1
    frames = frames_by_seed(lines)
    assert len(set(frames.values())) == 8
    assert frames == local.frames_without_ray()
    addresses = {ip_address(end.laddr.ip) for end in listening}
    assert {str(getattr(address, "ipv4_mapped", address)) for address in addresses} == {"127.0.0.1"}
    assert not [one for one in psutil.wait_procs(family, timeout=20)[1] if one.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("mode", ENGINES)
@pytest.mark.slow
def test_inputs_and_videos_need_no_shared_disk(cluster, host, mode):
    cluster.mode(mode)
    clip = np.random.default_rng(0).integers(0, 255, (5, 32, 32, 3), np.uint8)
    write_mp4(Path("clip.mp4"), clip, (32, 32), 16, "")
    for folder in ("stills", "peft", "other"):
        Path(folder).mkdir()
    for number, frame in enumerate(clip):
        Image.fromarray(frame).save(f"stills/{number}.png")
    Image.fromarray(clip[4]).save("other/0.png")
    lora = random_lora(find_model("demo").spec.config.shapes(), 8)
    save_file({key: value for key, value in lora.items() if "alpha" not in key}, "peft/adapter_model.safetensors")
    Path("peft/adapter_config.json").write_text('{"lora_alpha": 2}')
    inputs = [
        {"image": f"{HERE}/stills/0.png"},
        {"image": f"{HERE}/other/0.png", "video": f"{HERE}/stills"},
        {"video": f"{HERE}/clip.mp4"},
        {"continue_from": f"{HERE}/clip.mp4", "frames": 9},
        {"loras": [{"path": f"{HERE}/peft/adapter_model.safetensors", "strength": 0.5}]},
    ]
    jobs = [TINY | {"prompt": "a red circle", "seed": seed, "name": "x"} | one for seed, one in enumerate(inputs)]
    jobs.append(jobs[0] | {"format": "mp4", "name": "{image}"})
    flags = "--output-dir", f"{HERE}/outputs"

    status, lines = cluster(jobs, *flags)
    assert status == 0
    names = [Path(line["output"]).name for line in lines]
    assert names == ["x", "x(2)", "x(3)", "x(4)", "x(5)", "0.mp4"]
    assert sorted(path.name for path in Path("outputs").iterdir() if path.suffix != ".html") == sorted(names)
    for line, given in zip(lines, [*inputs, inputs[0]], strict=True):
        recorded = read_record(Path(line["output"]))["job"]
        assert recorded == line["job"]
        assert all(path in json.dumps(recorded) for path in re.findall(r'/proc/[^"]+', json.dumps(given)))
    assert not list(host.stage.glob("home/ray/on-*/*"))
    assert frames_by_seed(lines) == cluster.frames_without_ray()
    assert mode == "real" or any(notice.startswith("job 6 of") for notice in lines[5]["notices"])  # one engine made all
    again = [json.loads(line) for line in plain("jobs.json", "--json", *flags).stdout.splitlines()]
    assert [line["status"] for line in again] == ["skipped"] * 6


@pytest.mark.slow
def test_shots_and_a_kept_source_reach_the_workers(cluster):
    cluster.mode("stand-in")
    clip = np.random.default_rng(0).integers(0, 255, (5, 32, 32, 3), np.uint8)
    write_mp4(Path("clip.mp4"), clip, (32, 32), 16, "")
    Image.fromarray(clip[0]).save("still.png")
    save_file(random_lora(find_model("demo").spec.config.shapes(), 8), "style.safetensors")
    shots = [{}, {"loras": f"{HERE}/style.safetensors"}, {"image": f"{HERE}/still.png"}]
    job = TINY | {"prompt": "a", "seed": 1, "shots": shots, "continue_from": f"{HERE}/clip.mp4", "keep_source": True}

    status, [line] = cluster([job])
    assert status == 0
    assert len(read_pngs(line["output"])) == 5 + 4 + 4 + 5
    assert read_record(Path(line["output"]))["job"] == line["job"]
    assert frames_by_seed([line]) == cluster.frames_without_ray()


@pytest.mark.slow
def test_shots_sound_and_finishing_weights_reach_the_workers(cluster):
    cluster.mode("stand-in")
    Image.new("RGB", (32, 32)).save("start.png")
    write_mp4(Path("clip.mp4"), np.zeros((5, 32, 32, 3), np.uint8), (32, 32), 16, "")
    save_file(random_lora(find_model("demo").spec.config.shapes(), 8), "style.safetensors")
    upscaler()
    shots = ["a", {"prompt": "b", "image": f"{HERE}/start.png", "loras": [f"{HERE}/style.safetensors"]}]
    finishing = {"output_fps": 32, "interpolator": "ffmpeg", "output_size": "48x64", "format": "mp4"}
    files = {"audio": f"{HERE}/{music()}", "upscaler": f"{HERE}/4x tiny.safetensors", "metadata": "no-paths"}
    extension = {"prompt": "a", "continue_from": f"{HERE}/clip.mp4", "keep_source": True}
    status, lines = cluster([TINY | finishing | files | {"shots": shots}, TINY | finishing | extension])
    assert status == 0
    videos = sorted((Path(line["output"]) for line in lines), key=lambda video: probe(video).shape)
    assert [probe(video).shape for video in videos] == [(48, 64, 32, 18), (48, 64, 32, 20)]
    assert probe(videos[1]).sound_seconds
    assert read_record(videos[1])["job"]["audio"] == music()


@pytest.mark.slow
def test_a_chain_without_records_runs_in_order_and_is_skipped_the_next_time(cluster):
    first = TINY | {"prompt": "red", "metadata": "none", "format": "mp4"}
    jobs = [first, first | {"video": "job:previous"}]
    status, lines = cluster(jobs)
    assert (status, lines[1]["job"]["video"]) == (0, lines[0]["output"])
    assert [line["status"] for line in cluster(jobs)[1]] == ["skipped"] * 2


@pytest.mark.slow
def test_bad_jobs_cost_no_others(cluster):
    shutil.copytree(ROOT / "defaults" / "demo", "mine")
    jobs = [*prompts("die", "fail", "break once", "red"), {"stepz": 1}, {"prompt": "red", "model": f"{HERE}/mine"}]
    status, lines = cluster(jobs, "--ray-workers", "2")
    assert status == 1
    assert "Unknown key 'stepz'" in lines[0]["error"]
    assert "is missing or damaged on that host. Models are not sent to workers" in lines[1]["error"]
    by_prompt = {line["job"]["prompt"]: line for line in lines[2:]}
    assert len(lines) == 6
    assert "All 3 workers that ran this job were lost" in by_prompt["die"]["error"]
    assert "RuntimeError: as asked" in by_prompt["fail"]["error"]
    assert by_prompt["break once"]["status"] == by_prompt["red"]["status"] == "done"
    assert "lost during try 1 of 3" in " ".join(by_prompt["break once"]["notices"])


@pytest.mark.slow
def test_each_card_is_planned_for_with_its_share_of_the_ram(cluster):
    cluster.mode("cards")
    jobs = [{"prompt": "a boat"}, {"prompt": "a boat", "model": "wan2.1-t2v-14b"}]
    status, lines = cluster(jobs, "--dry-run", "--ram", "64", "--offload", "off", device="auto")
    refused, planned = sorted(lines, key=lambda line: line["status"])
    assert status == 1
    assert re.search(r"job 2: Worker \d on .*does not fit in 7.8 GiB of VRAM and 32.0 GiB of RAM", refused["error"])
    assert planned["job"]["model"] == "wan2.1-t2v-1.3b"
    assert sorted(re.findall(r"(\w+): attention", planned["plan"])) == ["Large", "Small"]
    assert sorted(re.findall(r"of (\S+) GiB VRAM, \S+ of 32.0 GiB RAM", planned["plan"])) == ["7.8", "79.8"]
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("mode", "device", "message"),
    [
        ("older", "cpu", "It has another version of Reelwright"),
        pytest.param("stand-in", "auto", "Its torch cannot use the GPU", marks=pytest.mark.slow),
    ],
)
def test_an_unfit_worker_stops_the_batch_before_any_work(cluster, mode, device, message):
    if device == "auto" and shutil.which("nvidia-smi"):
        pytest.skip("needs a host without a card")
    (cluster.stage / "older" / "reelwright").mkdir(parents=True, exist_ok=True)
    (cluster.stage / "older" / "reelwright" / "__init__.py").touch()
    cluster.mode(mode)
    status, [line] = cluster(prompts("red"), device=device)
    assert status == 1
    assert re.match(rf"Worker \d on \S+ cannot work. {message}", line["error"])


@pytest.mark.slow
def test_losing_every_worker_ends_the_batch(cluster):
    status, lines = cluster(prompts("die", "die", "die", "red"))
    assert status == 1
    assert [line["error"][:18] for line in lines] == ["No worker is left."] * 4


@pytest.mark.slow
def test_a_worker_that_cannot_be_replaced_ends_the_batch(cluster):
    with cluster.started(prompts("hang", "red")) as process:
        wait_for("job 1 of process")
        cluster.mode("absent")
        os.kill(int(re.search(r"job 1 of process (\d+)", Path("stderr").read_text())[1]), signal.SIGKILL)
        assert [json.loads(line)["error"][:18] for line in process.stdout] == ["No worker is left."] * 2
        assert process.wait() == 1
    assert "cannot work. Its Python has no Reelwright" in Path("stderr").read_text()


@pytest.mark.slow
def test_ctrl_c_keeps_what_is_finished_and_leaves_no_process(local):
    with local.started(prompts("red", "hang")) as process:
        wait_for("hanging 1/2")
        wait_for("Job 2: Notice: job 2 of process")
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 130
    assert len([path for path in Path("outputs").iterdir() if path.suffix != ".html"]) == 1
    assert not [one for one in psutil.wait_procs(family, timeout=20)[1] if one.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_an_installed_copy_runs_a_model_from_a_folder(local, tmp_path):
    """Installs the last commit. The dependencies are borrowed from this environment."""
    environment = tmp_path / "environment"
    subprocess.run(["git", "clone", "-q", ROOT, "source"], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    paths = sysconfig.get_paths("venv", {"base": environment, "platbase": environment})
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = [Path(paths["scripts"], "python"), "-m", "pip", "install", "--no-deps", "--no-build-isolation", "."]
    subprocess.run(install, cwd="source", check=True)
    shutil.move("source/defaults/demo", "mine")
    shutil.rmtree("source")
    local.program = [Path(paths["scripts"], "reelwright")]
    status, [line] = local([TINY | {"prompt": "red", "model": "mine"}])
    assert (status, line["job"]["model"]) == (0, str(tmp_path / "mine"))


def test_a_model_is_known_by_its_weights_wherever_they_lie():
    from reelwright.cluster.transfer import fingerprint

    for folder in ("a/mine", "b/mine", "c/mine"):
        shutil.copytree(ROOT / "defaults" / "demo", folder)
    [weights] = Path("c/mine/transformer").glob("*.safetensors")
    data = weights.read_bytes()
    weights.write_bytes(data[: len(data) // 2] + bytes(len(data) - len(data) // 2))
    first, copy, finetune = (fingerprint(find_model(f"{folder}/mine")) for folder in "abc")
    assert first == copy != finetune


def test_jobs_that_differ_only_in_model_low_are_sent_as_different_models():
    from reelwright.cluster.transfer import JobPacker, fingerprint

    models = [find_model("wan2.2-t2v-a14b", low=low) for low in (None, "none")]
    with remembering():
        sent = [JobPacker().pack(None, model, []).fingerprint for model in models]
    assert sent == [fingerprint(model) for model in models]
    assert sent[0] != sent[1]


@pytest.mark.parametrize(
    ("resource", "count", "expected"),
    [
        ("GPU", None, [("a", 3, "4"), ("b", 1, "8"), ("a", 3, "4"), ("a", 3, "4")]),
        ("GPU", 2, [("a", 1, "12"), ("b", 1, "8")]),
        ("CPU", None, [("a", 1, "12"), ("b", 1, "8"), ("c", 1, "1")]),
        ("CPU", 5, [("a", 2, "6"), ("b", 2, "4"), ("c", 1, "1"), ("a", 2, "6"), ("b", 2, "4")]),
    ],
)
def test_workers_are_spread_over_the_hosts_and_share_their_cores(monkeypatch, resource, count, expected):
    from reelwright.cluster.pool import slots_on

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    hosts = {"a": {"CPU": 12.0, "GPU": 3.0}, "b": {"CPU": 8.0, "GPU": 1.0}, "c": {"CPU": 1.0}}
    nodes = [{"NodeID": name, "NodeManagerHostname": name, "Resources": has} for name, has in hosts.items()]
    assert [(slot.node, slot.workers_on_host, slot.threads) for slot in slots_on(nodes, resource, count)] == expected
    with pytest.raises(ValueError, match="Lower --ray-workers"):
        slots_on(nodes, resource, 22)


@pytest.mark.parametrize(
    ("words", "address"),
    [
        ("a.txt b.txt --ray", "local"),
        ("--ray a.txt b.txt", "local"),
        ("a.txt --ray b.txt", "local"),
        ("--ray-workers 2 --ray --again a.txt b.txt", "local"),
        ("--ray auto a.txt b.txt", "auto"),
        ("a.txt b.txt --ray head.lan:6379", "head.lan:6379"),
        ("--ray=[::1]:6379 a.txt b.txt", "[::1]:6379"),
    ],
)
def test_the_word_after_the_flag_is_a_file_or_an_address(words, address):
    for name in ("a.txt", "b.txt", "auto"):
        Path(name).touch()
    given = commands.commands["batch"].make_context("batch", words.split()).params
    assert (given["ray"], given["files"]) == (address, (Path("a.txt"), Path("b.txt")))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--ray typo.txt", 2, '"typo.txt" is neither a file nor an address'),
        ("--ray head a.txt", 2, "Write an address as HOST:PORT"),
        ("--ray head:99999 a.txt", 2, "Write an address as HOST:PORT"),
        ("--ray ray://head:10001 a.txt", 2, "Ray Client is not supported"),
        ("--ray auto", 2, "Missing argument"),
        ("a.txt --ray-workers 2", 2, "--ray-workers needs --ray"),
        ("a.txt --ray --device cuda:1", 1, "CUDA_VISIBLE_DEVICES"),
        ("a.txt --ray", 1, "--ray needs the package Ray"),
    ],
)
def test_mistakes_get_a_clear_message(monkeypatch, words, status, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    Path("a.txt").write_text("red")
    result = plain(*words.split())
    assert result.exit_code == status
    assert message in result.stderr


def test_a_cluster_that_is_not_there_is_reported_at_once():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = plain("a.txt", "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
    assert result.exit_code == 1
    assert "cannot be joined" in result.stderr
