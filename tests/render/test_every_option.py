"""An option that gets no notice changes the frames, and one that is said to have no effect does not."""

import json
from pathlib import Path

import pytest

from reelwright import Job
from reelwright.catalogue.model import find_model
from tests.measures import read_pngs
from tests.option_cases import keys_that_act, needed_inputs, write_inputs
from tools.random_model import VARIANTS

# These tune a kernel or a file, and tiny png frames would not show them. resolve/test_unused.py covers them.
SEEN_IN_THE_PLAN = ("attention", "quality", "name")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"guidance": 1, "video": "first.mp4", "strength": 0.5}], ids=json.dumps)
@pytest.mark.parametrize("name", ["t2v", *VARIANTS])
def test_the_notices_agree_with_the_frames(name, options, runner, job_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = job_for(name, **options)
    traits = find_model(job.model).spec.traits
    write_inputs(traits.heads * traits.head_width)

    def outcome(options):
        result = runner.generate(Job.parse({key: options[key] for key in options if key not in SEEN_IN_THE_PLAN}))
        frames = read_pngs(Path(result.output)).tobytes()
        return (frames, [options.get(key) for key in SEEN_IN_THE_PLAN]), result.notices

    assert keys_that_act(job.given() | needed_inputs(traits), outcome) >= {"prompt", "seed", "cfg_zero_steps"}
