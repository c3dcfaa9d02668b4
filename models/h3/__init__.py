"""MiniMax H3: one transformer that makes a video and its stereo sound together."""
