"""What release e75f009 offered and stored still works. That release wrote the data; later ones may only add to it."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from reelwright.job.settings import Settings
from reelwright.queue.lease import Lease
from reelwright.queue.store import Queue
from reelwright.queue.worker import QueueWorker
from shared.media.video import read_comment
from tests.measures import psnr, read_pngs
from tests.release import surface

RELEASE = Path(__file__).parents[1] / "data" / "stored" / "e75f009"
SMALL_JOB = ["a red circle", "--model", "demo", "--size", "32x32", "--frames", 5, "--steps", 2]


def recorded(name):
    return json.loads((RELEASE / name).read_text("utf-8"))


def assert_includes(now, then):
    assert {key: now.get(key) for key in then} == then


def assert_has_keys(line, name):
    assert set(recorded("json-keys.json")[name]) - set(line) == set()


def assert_the_releases_frames(folder):
    """Another CPU may round differently, so a few values may be one level off."""
    assert psnr(read_pngs(folder), read_pngs(RELEASE / "outputs" / "frames")) > 55


def test_every_command_and_flag_is_parsed_as_it_was():
    assert_includes(surface.flags(), recorded("flags.json"))


def test_every_public_callable_takes_the_same_arguments():
    now = surface.signatures()
    for name, parameters in recorded("signatures.json").items():
        assert now[name][: len(parameters)] == parameters


def test_the_default_settings_are_the_same():
    assert_includes(Settings().model_dump(mode="json"), recorded("settings.json"))


@pytest.mark.parametrize(("flags", "job"), recorded("defaults.json").items(), ids=list(recorded("defaults.json")))
def test_each_model_and_preset_has_the_same_defaults(cli, flags, job):
    Image.new("RGB", (64, 64)).save("a.png")
    status, [line] = cli("generate", "a red circle", "--seed", 1, "--dry-run", "--ram", 512, *flags.split())
    assert status == 0
    for lora in line["job"]["loras"]:
        lora["path"] = Path(lora["path"]).name
    assert_includes(line["job"], job)


@pytest.mark.parametrize("command", ["models", "presets"])
def test_the_listings_keep_their_json_keys(cli, command):
    _, lines = cli(command)
    assert_has_keys(lines[0], command)


def test_compare_keeps_its_json_keys(cli):
    _, [line] = cli("compare", *SMALL_JOB, "--attention", "sdpa", "--device", "cpu")
    assert_has_keys(line, "compare")


@pytest.mark.slow
def test_doctor_keeps_its_json_keys(cli):
    _, [report] = cli("doctor", "--device", "cpu")
    assert_has_keys(report, "doctor")
    assert_has_keys(report["attention"][0], "doctor.attention")
    assert_has_keys(report["kernels"][0], "doctor.kernels")


def test_a_finished_batch_is_skipped_but_for_a_video_that_is_gone(cli):
    outputs = Path(shutil.copytree(RELEASE / "outputs", "outputs"))
    status, lines = cli("batch", RELEASE / "batch.toml")
    assert status == 0
    assert [line["status"] for line in lines] == ["skipped"] * 4
    assert [Path(line["output"]).stem for line in lines] == ["frames", "video", "drawn_seed_1", "drawn_seed_2"]

    (outputs / "drawn_seed_2.mp4").unlink()
    _, lines_again = cli("batch", RELEASE / "batch.toml")
    assert [line["status"] for line in lines_again] == ["skipped"] * 3 + ["done"]
    assert lines_again[3]["job"] == lines[3]["job"]  # with the seed that the release drew


def test_a_folder_of_frames_is_made_again_from_its_record(cli):
    status, [line] = cli("batch", RELEASE / "outputs" / "frames")
    assert (status, line["status"]) == (0, "done")
    assert_the_releases_frames(Path(line["output"]))
    assert_has_keys(line, "batch")
    assert_has_keys(line["job"], "batch.job")
    assert_has_keys(line["seconds"], "batch.seconds")


def test_a_video_is_made_again_with_the_same_record(cli):
    original = RELEASE / "outputs" / "video.mp4"
    _, [line] = cli("batch", original)
    then = json.loads(read_comment(original))
    now = json.loads(read_comment(Path(line["output"])))
    assert_includes(now.pop("job"), then.pop("job"))
    assert_includes(now, then)


def test_a_waiting_job_in_the_queue_runs(home):
    (home / "queue").mkdir(parents=True)
    shutil.copy(RELEASE / "queue.sqlite", home / "queue")
    queue = Queue()
    assert queue.get(1).status == "waiting"
    lease = Lease(queue)
    QueueWorker(lease, Settings(device="cpu")).run(lease.claim())
    assert queue.get(1).status == "done"
    assert_the_releases_frames(Path(queue.get(1).output))
