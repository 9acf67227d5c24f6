"""How each supported PyTorch op is said in the IR. Importing a module registers its ops."""

from qcompile.frontend.torch.converters import arithmetic, layers, movement, pooling

__all__ = ["arithmetic", "layers", "movement", "pooling"]
