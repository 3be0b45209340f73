"""Making a layer's input again in the backward pass, instead of saving it.

A convolution needs its input for its weight's gradient. In a U-Net that input is mostly the output
of a norm and an activation, which one quick pass can make again from what the norm has saved:

    conv ──▶ h ──▶ norm ──▶ activation ──▶ a ──▶ conv
             │                                    │
             └─ saved by the norm ◀───────────────┘ saves h too, which costs nothing, and not a

The layers find each other through the autograd graph, so it does not matter who calls them.
A layer whose output can be made again says so on its node, with `offer`. A layer that needs its
input looks at that tensor's `grad_fn`, with `recipe_for`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.memory import with_huge_pages

Saved = Sequence[Any]
"""What an autograd Function saves: tensors, and None for optional ones."""

Remake = Callable[[Saved, Tensor | None], Tensor]
"""Makes a tensor from saved ones. Given a tensor as well, it fills that and autograd sees nothing.
It must not hold on to any large tensor itself, so that autograd can free them all."""


class Recipe(NamedTuple):
    """How to get a tensor in the backward pass: save `saved`, and pass it to `remake`."""

    saved: Saved
    remake: Remake
    channels: int


class Offer(NamedTuple):
    """That a node's output can be made again from its saved tensors, while it is unchanged.

    `witness` has no memory, but shares the output's count of in-place changes.
    """

    remake: Remake
    parameters: slice
    channels: int
    witness: Tensor
    version: int


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """`ctx.save_for_backward`, for a Function whose output may be offered."""
    ctx.save_for_backward(*tensors)
    ctx.saved_addresses = _addresses(tensors)


def offer(output: Tensor, remake: Remake, parameters: slice) -> None:
    """Say that `remake` makes a Function's output from the tensors that it gave to `save`.

    `parameters` says which of those are the layer's own.
    """
    if output.grad_fn is not None and not _in_checkpoint():
        witness = output.detach()
        witness.data = output.new_empty(0)
        node: Any = output.grad_fn
        node.offer = Offer(
            remake, parameters, output.shape[1], witness, torch_compat.version(output)
        )


def recipe_for(x: Tensor) -> Recipe | None:
    """A recipe for x from tensors that are saved anyway, if there is one."""
    if x.grad_fn is None or _in_checkpoint():
        return None
    node = _skip_aliases(x.grad_fn)
    if node is not None and node.name() == "CatBackward0":
        return _concatenation(x, node) if torch_compat.version(x) == 0 else None
    return _offered_recipe(node)


def keep(x: Tensor) -> Recipe:
    """The recipe that saves x itself."""
    return Recipe((x,), lambda saved, _: saved[0], x.shape[1])


def _offered_recipe(node: Any) -> Recipe | None:
    found = getattr(node, "offer", None)
    if not isinstance(found, Offer) or torch_compat.version(found.witness) != found.version:
        return None
    try:
        # A saved-tensor hook may have compressed or offloaded the tensors, or FSDP released them.
        if _addresses(torch_compat.packed_tensors(node)) != node.saved_addresses:
            return None
        saved = list(node.saved_tensors)
    except RuntimeError:  # They have been freed, or changed in place.
        return None
    # The recipe runs in another layer's backward pass. By then an optimiser may have changed this
    # layer's parameters, or FSDP released them, so it takes copies.
    saved[found.parameters] = [
        None if each is None else each.clone() for each in saved[found.parameters]
    ]
    return Recipe(saved, found.remake, found.channels)


def _addresses(values: Saved) -> list[int | None]:
    return [each.data_ptr() if isinstance(each, Tensor) else None for each in values]


def _skip_aliases(node: Any) -> Any:
    """A tensor subclass, such as MONAI's MetaTensor, adds an alias to each result."""
    while node is not None and node.name() == "AliasBackward0":
        node = node.next_functions[0][0]
    return node


def _concatenation(x: Tensor, node: Any) -> Recipe | None:
    """A U-Net's decoder joins the channels of an enlarged tensor and of a skip connection."""
    parts = [_offered_recipe(_skip_aliases(each)) for each, _ in node.next_functions]
    recipes = [each for each in parts if each is not None]
    if len(recipes) < len(parts) or torch_compat.concatenated_axis(node) != 1:
        return None
    shape, strides, dtype, device = x.shape, x.stride(), x.dtype, x.device
    remakes, channels = [each.remake for each in recipes], [each.channels for each in recipes]
    bounds = [0, *itertools.accumulate(len(each.saved) for each in recipes)]

    def remake(saved: Saved, out: Tensor | None) -> Tensor:
        own = [saved[begin:end] for begin, end in itertools.pairwise(bounds)]
        if torch.is_grad_enabled():
            return torch.cat([part(each, None) for part, each in zip(remakes, own, strict=True)], 1)
        if out is None:
            out = with_huge_pages(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        for part, each, target in zip(remakes, own, out.split(channels, 1), strict=True):
            part(each, target)
        return out

    return Recipe([tensor for each in recipes for tensor in each.saved], remake, shape[1])


def _in_checkpoint() -> bool:
    """A checkpointed region must save the same tensors in both its runs, so it shares none."""
    hook = torch_compat.saved_tensor_pack_hook()
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"
