"""Block-sparse self-attention for video. Each method is one file, and `sparsity` imports no torch."""
