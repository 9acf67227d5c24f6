"""Divides a lowered graph into steps, and gives their tensors memory."""
