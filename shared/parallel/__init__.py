"""One clip on several devices: its tokens, or its guidance passes, are divided among ranks."""
