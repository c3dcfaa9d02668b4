"""The pass after sampling, which gives a clip its delivered size and frame rate.

`plan.py` decides how, without torch, and `stage.py` does it one frame at a time. `files.py` applies both to videos that
exist. The networks and filters themselves are in `shared/finishing/`.
"""
