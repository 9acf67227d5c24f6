"""How tensors and weights lie in memory, and the things that a kernel gets pointers to."""
