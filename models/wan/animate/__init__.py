"""Animate 2, which makes the character in an image move as the person in a driving video does.

It has the weights' shapes of I2V, and runs them over two streams of tokens: the driving video's, and the generated one.
Start with `stream`. The inputs of both are made in `models/wan/conditioning/animate.py`.
"""
