"""8-bit attention: Q and K in INT8, and the probabilities P and the values V in INT8 or FP8.

Start with `scheme`, then `twin`, which is the whole method in PyTorch. On a card, `launch` runs `quantise` and then one
of four loops: `dense` or `sparse` in Triton, or `hopper` or `hopper_sparse` in Gluon.
"""
