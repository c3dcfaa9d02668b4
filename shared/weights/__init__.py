"""Checkpoint files and the layers that hold their weights.

Without torch: `containers` reads one file's table of contents, `quantised_formats` finds each weight's scales in it,
and `header` answers questions about a whole checkpoint. `hub` downloads.

With torch: `mapping` maps the tensors as stored, `checkpoint` brings them into the one form that `stored` describes,
`conversion` converts a block to the precision in which it runs, and `linear` multiplies.
"""
