"""Building blocks that turn sampled frames into delivered ones. They know nothing of jobs.

A frame is a uint8 RGB array, [height, width, 3]. A size is (width, height), and a rate is a `Fraction`.

To change the rate, `retiming` streams frames through an interpolator: `rife`, or `interpolation_filter`, which needs
no weights. `cuts` finds where not to interpolate. `rife_layout` answers the planner's questions without torch.

To change the size, `resizing` scales and crops. `upscaling` first runs a network, in `tiles`: one of the two in
`esrgan`, or another that `upscaler_loading` gets from spandrel. `upscaler_layout` answers the planner's questions.
"""
