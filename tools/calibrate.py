"""Another name for `python -m reelwright.calibrate`, which release 0.1.0 documented."""

import runpy

if __name__ == "__main__":
    runpy.run_module("reelwright.calibrate", run_name="__main__")
