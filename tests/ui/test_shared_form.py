"""Every job key that takes a path, by every way into a shared page's form. The files are the test's own."""

import json
from pathlib import Path

import pytest
from own_routes import Routes
from PIL import Image

from reelwright import Job
from reelwright.job.options import INPUTS
from reelwright.job.paths import MAX_PATH

PATH_KEYS = (*INPUTS, "audio", "wildcard_folder", "model", "model_low", "preset", "loras", "interpolator", "upscaler")


def test_no_key_that_takes_a_path_is_left_out():
    described = Job.model_json_schema()
    properties = described.get("properties") or described["$defs"]["Job"]["properties"]
    files = {key for key, schema in properties.items() if f'"maxLength": {MAX_PATH}' in json.dumps(schema)}
    assert {"image", "model", "driving_video"} <= files <= set(PATH_KEYS)


def sessions(key, path):
    """The key as typed text, as a stored file, in a shot, in a restored job, and in a job that another follows."""
    values = {"model": "demo", "prompt": "a", "wildcards": "on", "output_fps": "32", "output_size": "64x64"}
    state = {"values": values, "added": [key]}
    job = {"model": "demo", "prompt": "a", key: path}
    yield state | {"values": values | {key: path}}, []
    yield state | {"files": {key: [path]}}, []
    yield state | {"shots": [{"id": 1, "values": {"prompt": "a"}, "files": {key: [path]}, "added": [key]}]}, []
    yield state, [{"do": "load", "value": json.dumps(job)}]
    yield state, [{"do": "load-next", "key": "image", "value": json.dumps({"image": path} | job)}]


@pytest.mark.parametrize(
    "key", [key if key == "image" else pytest.param(key, marks=pytest.mark.slow) for key in PATH_KEYS]
)
def test_the_form_answers_alike_whether_or_not_the_path_exists_and_queues_no_job_with_it(key):
    shared, file = Routes(is_remote=True), Path("private.png").absolute()

    def answers():
        found = []
        for state, actions in sessions(key, str(file)):
            found.append(shared.post("/form/act", state=state, actions=actions))
            shared.post("/form/act", state=state, actions=[*actions, {"do": "generate"}])
        return found

    Image.new("RGB", (320, 48)).save(file)
    with_the_file = answers()
    assert not any(file.name in json.dumps(entry.job) for entry in shared.app.queue.entries("waiting"))
    file.unlink()
    assert answers() == with_the_file
