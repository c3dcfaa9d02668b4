"""Self-attention over some of the blocks of a video's tokens. Each method is one file; `sparsity` imports no torch."""
