"""Vision Transformers over one patch size, and over several with cross-view attention."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from timm.layers import Mlp
from timm.models.cait import ClassAttn
from timm.models.vision_transformer import Block
from torch import Tensor, nn

CROSS_VIEW_AFTER = (1, 3)  # blocks
_MLP_RATIO = 4


class View(NamedTuple):
    patch: int
    width: int
    heads: int


class ClassTokenBlock(nn.Module):
    """A pre-norm block's output for the class token, which is all that is read of a last block."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attn = ClassAttn(width, heads, qkv_bias=True)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = Mlp(width, _MLP_RATIO * width)

    def forward(self, tokens: Tensor) -> Tensor:
        token = tokens[:, :1] + self.attn(self.norm1(tokens))
        return token + self.mlp(self.norm2(token))


class CrossViewAttention(nn.Module):
    """A view's tokens query a projection of the next finer view's. It starts as the identity."""

    def __init__(self, view: View, finer: View) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(view.width, eps=1e-6)
        self.project = nn.Sequential(
            nn.LayerNorm(finer.width, eps=1e-6), nn.Linear(finer.width, view.width)
        )
        self.attention = nn.MultiheadAttention(view.width, view.heads, batch_first=True)
        _initialize(self)
        nn.init.trunc_normal_(self.attention.in_proj_weight, std=0.02)
        nn.init.zeros_(self.attention.out_proj.weight)

    def forward(self, tokens: Tensor, finer_tokens: Tensor) -> Tensor:
        context = self.project(finer_tokens)
        return tokens + self.attention(self.norm(tokens), context, context, need_weights=False)[0]


class Encoder(nn.Module):
    """A class token, learned positions and pre-norm blocks over `count` tokens."""

    def __init__(self, view: View, count: int, depth: int, finer: View | None = None) -> None:
        super().__init__()
        self.class_token = _learned_tokens(1, view.width)
        self.positions = _learned_tokens(1 + count, view.width)
        self.blocks = nn.Sequential(
            *(Block(view.width, view.heads, _MLP_RATIO, qkv_bias=True) for _ in range(depth - 1))
        )
        self.blocks.add_module("last", ClassTokenBlock(view.width, view.heads))
        _initialize(self)
        self.cross_view = nn.ModuleDict(
            {str(done): CrossViewAttention(view, finer) for done in CROSS_VIEW_AFTER if finer}
        )

    def forward(
        self, tokens: Tensor, finer: Sequence[Tensor] = (), depth: int | None = None
    ) -> list[Tensor]:
        """The tokens after 0, 1 ... `depth` blocks. `finer` is that list for the finer view."""
        class_tokens = self.class_token.expand(len(tokens), -1, -1)
        states = [torch.cat([class_tokens, tokens], 1) + self.positions]
        for done, block in enumerate(list(self.blocks)[:depth]):
            tokens = states[-1]
            if str(done) in self.cross_view:
                tokens = self.cross_view[str(done)](tokens, finer[done])
            states.append(block(tokens))
        return states


class ViewEncoder(nn.Module):
    """An `Encoder` over an image's patches."""

    def __init__(self, view: View, size: int, depth: int, finer: View | None = None) -> None:
        super().__init__()
        if size < view.patch or size % view.patch:
            raise ValueError(f"size must be a multiple of the patch, {view.patch}, got {size}")
        if depth <= max(CROSS_VIEW_AFTER):
            raise ValueError(f"depth must be above {max(CROSS_VIEW_AFTER)}, got {depth}")
        self.side = size // view.patch
        self.embed = nn.Conv2d(3, view.width, view.patch, view.patch)
        _initialize(self)
        self.encoder = Encoder(view, self.side**2, depth, finer)

    def forward(
        self, images: Tensor, finer: Sequence[Tensor] = (), depth: int | None = None
    ) -> list[Tensor]:
        return self.encoder(self.embed(images).flatten(2).mT, finer, depth)

    def as_map(self, tokens: Tensor) -> Tensor:
        """(N, 1 + side², C) tokens as a (N, C, side, side) view, without the class token."""
        return tokens[:, 1:].mT.unflatten(2, (self.side, self.side))


class PlainTransformer(nn.Module):
    """One view alone. Its interface is `MultiViewTransformer`'s."""

    def __init__(self, view: View, size: int, depth: int) -> None:
        super().__init__()
        self.width = view.width
        self.middle = ViewEncoder(view, size, depth)
        self.norm = nn.LayerNorm(view.width, eps=1e-6)

    def forward(self, images: Tensor, tap: int) -> tuple[Tensor, Tensor]:
        states = self.middle(images)
        return self.norm(states[-1][:, 0]), self.middle.as_map(states[tap])

    def tapped(self, images: Tensor, tap: int) -> Tensor:
        return self.middle.as_map(self.middle(images, depth=tap)[tap])


class MultiViewTransformer(nn.Module):
    """Three views, from coarse to fine, and a global encoder over their class tokens.

    Each view but the finest attends to the next finer one before its second and fourth blocks.
    """

    def __init__(self, views: Sequence[View], size: int, depth: int) -> None:
        super().__init__()
        coarse, middle, fine = views
        self.width = middle.width
        self.coarse = ViewEncoder(coarse, size, depth, finer=middle)
        self.middle = ViewEncoder(middle, size, depth, finer=fine)
        self.fine = ViewEncoder(fine, size, depth)
        self.summaries = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(view.width, eps=1e-6), nn.Linear(view.width, self.width))
            for view in views
        )
        _initialize(self.summaries)
        self.global_encoder = Encoder(middle, len(views), depth=2)
        self.norm = nn.LayerNorm(self.width, eps=1e-6)

    def forward(self, images: Tensor, tap: int) -> tuple[Tensor, Tensor]:
        """The final class token (N, width), and the middle view's map after `tap` blocks."""
        fine = self.fine(images)
        middle = self.middle(images, fine)
        coarse = self.coarse(images, middle)
        tokens = [
            summary(states[-1])
            for summary, states in zip(self.summaries, (coarse, middle, fine), strict=True)
        ]
        token = self.global_encoder(torch.cat(tokens, 1))[-1][:, 0]
        return self.norm(token), self.middle.as_map(middle[tap])

    def tapped(self, images: Tensor, tap: int) -> Tensor:
        """That map alone, from only the layers that it depends on."""
        read = max((done for done in CROSS_VIEW_AFTER if done < tap), default=0)
        fine = self.fine(images, depth=read) if read else ()
        return self.middle.as_map(self.middle(images, fine, depth=tap)[tap])


def linear_head(width: int, classes: int) -> nn.Linear:
    head = nn.Linear(width, classes)
    _initialize(head)
    return head


def _learned_tokens(count: int, width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(1, count, width), std=0.02))


def _initialize(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)) and layer.bias is not None:
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
