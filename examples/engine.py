"""Makes several videos with one `Engine`, on the demo model: python examples/engine.py"""

from PIL import Image

from reelwright import Cancelled, Engine, Job

DRAFT = {"model": "demo", "size": "64x64", "frames": 5, "steps": 4, "seed": 1}

with Engine(output_dir="clips") as engine:
    job = Job(prompt="a red circle moving left", **DRAFT)
    print(engine.plan(job).plan)

    # A video file, with progress.
    result = engine.generate(job, on_progress=print)
    print("Saved", result.output)

    # Frames as arrays, and no file. The model is still loaded.
    for frame in engine.frames(job):
        last = Image.fromarray(frame)

    # A PIL image as the first frame of the next video.
    result = engine.generate(Job(prompt="a red circle moving up", image=last, **DRAFT))
    print("Saved", result.output)

    # A job that is cancelled after its second step.
    def stop_early(progress):
        if progress.stage == "denoise" and progress.done == 2:
            engine.cancel()

    try:
        engine.generate(Job(prompt="a blue square moving down", **DRAFT), on_progress=stop_early)
    except Cancelled:
        print("Cancelled")
