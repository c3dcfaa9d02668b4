"""Attention with interchangeable backends. A call has the same meaning whichever backend runs it.

Start at `api.pay_attention`, the public function, or at `router.Attention`, which models use. A mode is the name by
which a user chooses a backend. `modes` lists them without importing torch.
"""
