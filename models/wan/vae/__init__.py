"""Our loops over the weights of diffusers' Wan VAE: one frame at a time, and in strips where memory is short."""
