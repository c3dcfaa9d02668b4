"""Turns ordinary pictures into what VACE is steered by: skeletons, depth, line drawings, masks and cut-outs."""
