import json

import pytest

from tests.bench.conftest import bench, in_this_process, package, untried  # noqa: F401
from tests.bench.test_model import two_paths  # noqa: F401


@pytest.mark.slow
def test_bench_makes_both_clips_from_a_driving_video_and_checks_every_block(bench, tiny_animate, saved, footage):  # noqa: F811
    flags = "--model", tiny_animate(distilled=True), "--size", "48x32", "--frames", 5, "--steps", 3, "--json"
    result = bench(*flags, "--image", saved(footage[0]), "--driving-video", saved(footage[:5]))
    assert result.exit_code == 0, result.output
    weights = json.loads(result.stdout)["weights"]
    assert (weights["fault"], [clip["fault"] for clip in weights["clips"]]) == (None, [None, None])
    assert [len({each["block"] for each in path["blocks"]}) for path in weights["paths"]] == [11, 11]
