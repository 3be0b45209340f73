"""Putting BPCA into an existing network."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from hpkern.nn import places
from hpkern.nn.pooling import BPCAPool2d, BPCAPool3d, BPCAUnpool2d, BPCAUnpool3d
from hpkern.ops.bpca.window import parse_window

_POOLS = (nn.MaxPool2d, nn.MaxPool3d)
_UNPOOLS = (nn.MaxUnpool2d, nn.MaxUnpool3d)
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_OPTIONS = ("scope", "basis_grad", "track_running_stats", "momentum", "sync", "n_components")
_MOST_IMAGE_CHANNELS = 4

Places = dict[Any, list[places.Place]]


def swap_pooling(
    model: nn.Module,
    strided: bool = False,
    only: str | Iterable[str] | None = None,
    **pool_options: Any,
) -> list[str]:
    """Replace a model's MaxPool2d and MaxPool3d layers with BPCA, in place, and return their names.

    The model then computes something else: train or fine-tune it. Its parameters and output shapes
    stay as they were, and so do its `state_dict` keys unless `track_running_stats` adds buffers.
    A shared layer stays shared, and a pool that returns indices is swapped with its MaxUnpool.

    Args:
        strided: Also turn each strided convolution into BPCA pooling followed by the same
            convolution at stride 1. One that reads the raw input, has a `forward` of its own or
            whose output would change size is left alone and named in a warning.
        only: Names of the layers to swap, or of modules that hold them. A convolution that is
            named itself is converted even if it reads the raw input or has its own `forward`.
        pool_options: `scope`, `basis_grad`, `track_running_stats`, `momentum` and `sync`, as for
            `BPCAPool3d`.

    Raises:
        ValueError: If there is nothing to swap, or a layer cannot be. The model is then unchanged.
    """
    _check_arguments(model, strided, pool_options)
    layers = places.find(model)
    chosen, skipped = _choose(layers, strided, [only] if isinstance(only, str) else only)
    partners = _pair_unpools(layers, chosen)
    new = {}
    for layer in layers:
        if layer in (partners if isinstance(layer, _UNPOOLS) else chosen):
            try:
                new[layer] = _bpca_layer(layer, partners.get(layer), layers[layer], pool_options)
            except ValueError as error:
                raise ValueError(f"cannot swap {layers[layer][0].name!r}: {error}") from error
            new[layer].to(_device(layer, layers[layer][0].owner, model))
    if skipped:
        warnings.warn(f"swap_pooling left alone {skipped}", stacklevel=2)

    # Nothing has changed so far, and nothing below can fail.
    places.replace(model, {old: new[old] for old in new if not isinstance(old, _CONVOLUTIONS)})
    for old, layer in new.items():
        if isinstance(old, _CONVOLUTIONS):
            _pool_before(old, layer)
            continue
        vars(layer).update({key: value for key, value in vars(old).items() if "_hook" in key})
        if _needs_registering(layer, layers[old]):
            owner: Any = layers[old][0].owner
            owner.bpca_pools = nn.ModuleList([*getattr(owner, "bpca_pools", []), layer])
            owner.bpca_pools.training = owner.training
    return [layers[old][0].name for old in new]


def _check_arguments(model: nn.Module, strided: bool, options: dict[str, Any]) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, _POOLS):
        raise ValueError(f"a lone {model} has no parent to swap it in; make a BPCAPool directly")
    if strided not in (True, False):
        raise TypeError(f"strided must be True or False, got {strided!r}; pass names as only=")
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(f"expected pooling options among {_OPTIONS[:-1]}, got {unknown}")
    if (rank := options.get("n_components", 1)) != 1:
        raise ValueError(f"the next layer's channels would not fit: got n_components={rank!r}")


def _choose(layers: Places, strided: bool, only: Iterable[str] | None) -> tuple[list[Any], str]:
    """Return the layers to swap, and a description of those passed over."""
    wanted = [""] if only is None else list(only)
    if not wanted:
        raise ValueError("only= is empty; leave it out to swap every layer")
    # A convolution that the model hides in a plain list is no part of what it trains.
    candidates = [
        layer
        for layer, where in layers.items()
        if _resamples(layer) and (where[0].registered or not isinstance(layer, _CONVOLUTIONS))
    ]
    chosen: dict[Any, None] = {}
    reasons, named = {}, set()
    for name in wanted:
        inside = [each for each in candidates if any(_within(p.name, name) for p in layers[each])]
        if only is not None and not inside:
            raise ValueError(
                f"only= has {name!r}, which is or holds no max pooling or strided convolution; "
                f"those are {[layers[each][0].name for each in candidates]}"
            )
        chosen |= dict.fromkeys(inside)
        if only is not None:
            named |= {each for each in inside if any(p.name == name for p in layers[each])}

    for layer in list(chosen):
        reason = _obstacle(layer, layers, layer in named)
        if not reason and isinstance(layer, _CONVOLUTIONS) and not strided:
            reason = "converting a convolution needs strided=True"
        if reason and layer in named:
            raise ValueError(f"cannot swap {layers[layer][0].name!r}: {reason}")
        if reason:
            reasons[layer] = f"{layers[layer][0].name!r} ({reason})"
            del chosen[layer]

    if all(isinstance(layer, _UNPOOLS) for layer in chosen):
        why = ", ".join(reasons.values())
        raise ValueError(
            f"found nothing to swap; passed over {why}"
            if why
            else "found no MaxPool2d or MaxPool3d module to swap; a call of F.max_pool3d is not one"
        )
    reported = [why for each, why in reasons.items() if strided or isinstance(each, _POOLS)]
    return list(chosen), ", ".join(reported)


def _within(name: str, parent: str) -> bool:
    return not parent or f"{name}.".startswith(f"{parent}.")


def _dims(layer: nn.Module) -> int:
    return 3 if isinstance(layer, nn.MaxPool3d | nn.MaxUnpool3d | nn.Conv3d) else 2


def _resamples(layer: nn.Module) -> bool:
    if isinstance(layer, _CONVOLUTIONS):
        return max(layer.stride) > 1
    if isinstance(layer, _POOLS + _UNPOOLS):
        size = layer.kernel_size
        return any(each != 1 for each in (size if isinstance(size, Iterable) else [size]))
    return False


def _obstacle(layer: Any, layers: Places, named: bool) -> str | None:
    if not isinstance(layer, _CONVOLUTIONS):
        standard = any(type(layer).forward is kind.forward for kind in _POOLS + _UNPOOLS)
        return None if standard else f"{type(layer).__name__} has a forward method of its own"
    # Pooling subtracts the mean, and absolute intensity matters (in CT, say).
    first = next(each for each in layers if isinstance(each, _CONVOLUTIONS))
    like_first = layer.in_channels == first.in_channels <= _MOST_IMAGE_CHANNELS
    if (layer is first or like_first) and not named:
        return "it seems to read the raw input; name it in only= to convert it"
    padding: Any = (0,) * _dims(layer) if layer.padding == "valid" else layer.padding
    axes = zip(layer.kernel_size, layer.stride, padding, layer.dilation, strict=True)
    if any(stride > 1 and 2 * pad != gap * (size - 1) for size, stride, pad, gap in axes):
        return (
            f"its output would change size, as 2·padding ≠ dilation·(kernel − 1) with "
            f"padding={layer.padding}, dilation={layer.dilation}, kernel_size={layer.kernel_size}"
        )
    # Such a method may pad or stride by itself.
    if not named and all(type(layer).forward is not kind.forward for kind in _CONVOLUTIONS):
        kind = type(layer).__name__
        return f"{kind} has a forward method of its own; name it in only= to convert it"
    return None


def _pair_unpools(layers: Places, chosen: list[Any]) -> dict[Any, Any]:
    """Map each unpool that must be swapped to a pool with its kernel and stride."""
    groups: dict[Any, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for layer in layers:
        gives_indices = isinstance(layer, _POOLS) and layer.return_indices
        if (gives_indices or isinstance(layer, _UNPOOLS)) and _resamples(layer):
            window = parse_window(_dims(layer), layer.kernel_size, layer.stride, 0, 1)
            groups[_dims(layer), window][not gives_indices].append(layer)

    partners: dict[Any, Any] = {}
    for all_pools, all_unpools in groups.values():
        pools = [each for each in all_pools if each in chosen]
        unpools = [each for each in all_unpools if each in chosen]
        if not all_pools or not (pools or unpools):
            continue
        if pools == all_pools:
            unpools = all_unpools
        name = layers[(pools or unpools)[0]][0].name
        if not all_unpools:
            raise ValueError(f"cannot swap {name!r}: no MaxUnpool module could take its indices")
        if not pools or not unpools or (pools != all_pools and unpools == all_unpools):
            others = [layers[each][0].name for each in all_pools + all_unpools]
            raise ValueError(f"cannot swap {name!r} alone: name both ends of a pair from {others}")
        if any(_obstacle(each, layers, True) for each in unpools):
            raise ValueError(f"cannot swap {name!r}: its unpool has a forward method of its own")
        if len({str(each.dilation) for each in pools}) > 1:
            raise ValueError(f"cannot swap {name!r}: pools that differ in dilation share an unpool")
        partners |= dict.fromkeys(unpools, pools[0])
    return partners


def _bpca_layer(
    old: Any, partner: Any, where: list[places.Place], options: dict[str, Any]
) -> nn.Module:
    pool, unpool = (BPCAPool3d, BPCAUnpool3d) if _dims(old) == 3 else (BPCAPool2d, BPCAUnpool2d)
    new: nn.Module
    if isinstance(old, _CONVOLUTIONS):
        new = pool(old.stride, ceil_mode=True, **options)
    elif isinstance(old, _UNPOOLS):
        new = unpool(old.kernel_size, old.stride, old.padding, partner.dilation)
    else:
        window = old.kernel_size, old.stride, old.padding, old.dilation
        new = pool(*window, old.return_indices, old.ceil_mode, **options)

    _, owner, registered = where[0]
    if _needs_registering(new, where) and isinstance(owner, nn.Sequential):
        raise ValueError("it is in a plain list, where its running statistics would be lost")
    return new.train(old.training if registered else owner.training)


def _needs_registering(layer: nn.Module, where: list[places.Place]) -> bool:
    """Buffers in a plain list would miss `state_dict`, `to` and `eval`."""
    return getattr(layer, "track_running_stats", False) and not any(
        place.registered for place in where
    )


def _device(*modules: nn.Module) -> torch.device | None:
    tensors = (tensor for each in modules for tensor in (*each.parameters(), *each.buffers()))
    return next((tensor.device for tensor in tensors), None)


def _pool_before(convolution: Any, pool: nn.Module) -> None:
    """A hook, not a wrapper: the layer keeps its class, parameters and `state_dict` keys."""
    convolution.stride = (1,) * len(convolution.stride)
    convolution.bpca_pool = pool
    convolution.register_forward_pre_hook(_pool_input, with_kwargs=True)


def _pool_input(
    convolution: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (convolution.bpca_pool(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "input": convolution.bpca_pool(kwargs["input"])}
