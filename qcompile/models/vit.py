"""A small vision transformer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from qcompile.errors import QCompileError
from qcompile.models.parts import IMAGENET, Shape, is_small, named

SMALL_GRID, LARGE_PATCH = 4, 16


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, activation: nn.Module) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width, 1e-6), Attention(width, heads)
        self.norm2 = nn.LayerNorm(width, 1e-6)
        self.mlp = named(fc1=nn.Linear(width, hidden), act=activation, fc2=nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class ViT(nn.Module):
    """Its names fit timm's weights. `patch=0` cuts a small image in 4x4, and a large one by 16.

    Binary layers want `relu`: a ReLU before a sign is bypassed, where GELU would turn its gradient.
    """

    def __init__(
        self,
        shape: Shape = IMAGENET,
        classes: int = 1000,
        width: int = 64,
        depth: int = 4,
        heads: int = 4,
        expansion: int = 2,
        patch: int = 0,
        relu: bool = False,
    ) -> None:
        super().__init__()
        default = max(1, min(shape[1:]) // SMALL_GRID) if is_small(shape) else LARGE_PATCH
        patch = patch or default
        if width % heads or patch > min(shape[1:]):
            raise QCompileError("vit's heads must divide its width, and its patch fit the image")
        tokens = 1 + (shape[1] // patch) * (shape[2] // patch)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.2 * torch.randn(1, tokens, width))
        self.patch_embed = named(proj=nn.Conv2d(shape[0], width, patch, patch))
        activation = nn.ReLU if relu else nn.GELU
        blocks = (Block(width, heads, expansion * width, activation()) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks)
        self.norm, self.head = nn.LayerNorm(width, 1e-6), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        patches = self.patch_embed(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), patches], 1) + self.pos_embed
        return self.head(self.norm(self.blocks(tokens)[:, 0]))
