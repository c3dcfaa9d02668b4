"""The `bench` command's work: a card's speed and accuracy, as a report that its owner can share.

`speed.measure_speed` needs no model. `model.check_model` checks real weights. `report` turns their data into text.
Only `child`, `blocks`, `random_block` and `execution` import torch.
"""
