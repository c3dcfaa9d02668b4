"""Recognises ComfyUI's workflows, and offers the few values in them that mean the same here.

A workflow is a program, so it is never run or translated as a whole. Start at `offer.read_offer`.
"""

from reelwright.comfyui.offer import Offer, read_offer

__all__ = ["Offer", "read_offer"]
