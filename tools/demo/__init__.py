"""Trains and scores the demo model, a miniature Wan that draws moving shapes."""
