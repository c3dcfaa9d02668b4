"""The `bench` command: measures a GPU's speed and accuracy, and writes a report that its owner can share.

`speed.measure_speed` needs no model files. `model.check_model` checks real weights. `report` and `markdown` turn the
results into text. Only `child`, `blocks` and `execution` import torch. `models/bench.py` is what a family provides.
"""
