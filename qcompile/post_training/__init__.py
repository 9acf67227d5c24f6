"""Quantizing a trained model from a few samples, without labels.

It works on the frozen float graph, so every frontend and task shares it. Tensors here are
[batch, height, width, channels], as in the IR's interpreter.
"""
