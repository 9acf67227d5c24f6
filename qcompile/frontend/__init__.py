"""From PyTorch modules to fx graphs, and from those to the typed IR."""
