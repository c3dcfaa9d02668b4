"""Checkpoint files and the layers that hold their weights.

Without torch: `containers` reads one file's table of contents, `quantised_formats` finds each weight's scales in it,
and `header` answers questions about a whole checkpoint. `hub` downloads.

With torch: `mapping` maps the tensors as stored, `checkpoint` normalises them to the layout in `stored.py`,
`conversion` converts a block to the precision in which it runs, and `linear` has the layers that run on it.
`row_cuts` splits fused matrices, and `on_demand` runs another library's model on mapped weights.

Adapters: `lora_keys` and `lora_shapes` read a header without torch, `lora` makes the tensors that join a block, and
`lycoris` runs LoKr and LoHa.

"Packed" weights are in a GGUF or ComfyUI block format, and are unpacked before each matmul.
"Rotated" weights have each group of input channels multiplied by a Hadamard matrix, which spreads outliers.
"""
