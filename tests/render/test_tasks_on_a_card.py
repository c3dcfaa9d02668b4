from dataclasses import replace

import numpy as np
import pytest

from reelwright.job.settings import Settings
from reelwright.runner import Runner
from shared.monitor import Monitor
from tests.measures import psnr, read_pngs


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["i2v", "i2v-experts", "ti2v", "vace"])
@pytest.mark.slow
def test_streaming_and_graphs_change_no_frame_of_a_long_guided_job(job_for, saved, clip, tmp_path, name, device):
    options = {"frames": 13, "window": 9, "overlap": 1, "nag_scale": 5, "skip_layers": [1], "skip_span": (0.25, 0.75)}
    options |= {"reference_images": [saved(clip[1])]} if name == "vace" else {}
    job, clips = job_for(name, image=saved(clip[0]), attention="sdpa", **options), []
    for graphs in ("off", "on"):
        runner = Runner(Settings(device=device, graphs=graphs, output_dir=str(tmp_path)))
        task = runner.prepare(job)
        if graphs == "on":
            needs = task.plan.needs
            memory = replace(task.plan.memory, resident=0, pinned=needs.blocks, together=name != "i2v")
            task = replace(task, plan=replace(task.plan, memory=memory))
        clips.append(read_pngs(runner.run(task, Monitor(on_preview=np.asarray)).output))
    assert psnr(*clips) > 60
