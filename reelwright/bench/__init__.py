"""The `bench` command: measures a GPU's speed and accuracy, and writes a report that its owner can share.

`speed.measure_speed` needs no model files. `model.check_model` checks real weights. `report` and `markdown` turn the
results into text. Only `child`, `blocks` and `execution` import torch. A model family implements `models/bench.py`.

A "path" is an attention mode together with a precision of the linears.
"""
