"""An option that gets no notice changes the frames, and one that is said to have no effect does not."""

from pathlib import Path

import pytest

from reelwright import Job
from reelwright.catalogue.model import find_model
from reelwright.plan.unused import RULES
from tests.measures import read_pngs
from tests.option_cases import keys_that_act, needed_inputs, write_inputs

# The keys that can be unused. resolve/test_unused.py tries all of them on every model, but renders nothing.
KEYS = [key for key, rules in RULES.items() if rules]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("t2v", {"steps": 2}), ("i2v-experts", {"guidance": 1, "video": "first.mp4", "strength": 0.5})],
    ids=["guided", "an unguided restyle"],
)
def test_the_notices_agree_with_the_frames(name, options, runner, job_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = job_for(name, **options)
    traits = find_model(job.model).spec.traits
    write_inputs(traits.heads * traits.head_width)

    def outcome(options):
        result = runner.generate(Job.parse(options))
        return read_pngs(Path(result.output)).tobytes(), result.notices

    assert keys_that_act(job.given() | needed_inputs(traits), outcome, KEYS) >= {"prompt", "guidance", "shift"}
