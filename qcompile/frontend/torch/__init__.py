"""Traces a PyTorch model, and freezes the traced network into the IR."""
