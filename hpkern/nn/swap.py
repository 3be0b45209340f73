"""Putting BPCA into an existing network."""

import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from hpkern.nn import places
from hpkern.nn.acceleration.layers import original_class
from hpkern.nn.functional_pools import calls_max_pool
from hpkern.nn.pooling import BPCAPool2d, BPCAPool3d, BPCAUnpool2d, BPCAUnpool3d
from hpkern.nn.strided import keeps_output_size, pool_before, rounds_up
from hpkern.ops.bpca.window import parse_window

_POOLS = (nn.MaxPool2d, nn.MaxPool3d)
_UNPOOLS = (nn.MaxUnpool2d, nn.MaxUnpool3d)
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_OPTIONS = ("scope", "basis_grad", "track_running_stats", "momentum", "sync", "n_components")
_MAX_IMAGE_CHANNELS = 4

_WHAT_CAN_BE_SWAPPED = (
    "BPCA replaces max pooling modules and, with strided=True, strided convolutions between "
    "feature maps. A transformer such as UNETR or SwinUNETR has neither: it shrinks its input by "
    "embedding and merging patches. Use a convolutional network, such as MONAI's BasicUNet, "
    "DynUNet, SegResNet or VNet, or call hpkern.BPCAPool3d in a forward method of your own"
)

Places = dict[Any, list[places.Place]]


def swap_pooling(
    model: nn.Module,
    strided: bool = False,
    only: str | Iterable[str] | None = None,
    **pool_options: Any,
) -> list[str]:
    """Replace a model's MaxPool2d and MaxPool3d layers with BPCA, in place, and return their names.

    The model then computes something else: train or fine-tune it. Its parameters and output shapes
    stay as they were, so its old weights still load. Its new `state_dict` has extra keys, and loads
    strictly only into a model that was swapped too. A shared layer stays shared, and a pool that
    returns indices is swapped with its MaxUnpool. A call of `F.max_pool3d` cannot be swapped, and
    is named in a warning.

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
            pool_before(old, layer)
            continue
        vars(layer).update({key: value for key, value in vars(old).items() if "_hook" in key})
        if isinstance(old, _POOLS) and not _is_registered(layers[old]):
            _add_to_state_dict(layer, layers[old][0])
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
    # A convolution in a plain list is not among the model's parameters, so it is left alone.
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
        reason = _reason_to_skip(layer, layers, layer in named)
        if not reason and isinstance(layer, _CONVOLUTIONS) and not strided:
            reason = "converting a convolution needs strided=True"
        if reason and layer in named:
            raise ValueError(f"cannot swap {layers[layer][0].name!r}: {reason}")
        if reason:
            reasons[layer] = f"{layers[layer][0].name!r} ({reason})"
            del chosen[layer]

    functional = [
        f"{where[0].name or 'the model'!r} ({type(layer).__name__} calls a functional max pool; "
        "change that to hpkern.functional.bpca_pool3d or bpca_pool2d, or to a MaxPool module)"
        for layer, where in layers.items()
        if not isinstance(layer, _POOLS)
        and any(_within(place.name, name) for place in where for name in wanted)
        and calls_max_pool(layer)
    ]
    if all(isinstance(layer, _UNPOOLS) for layer in chosen):
        message = "found no MaxPool2d or MaxPool3d module to swap"
        if reasons or functional:
            passed_over = ", ".join([*reasons.values(), *functional])
            message = f"found nothing to swap; passed over {passed_over}"
        if not functional and all(_embeds_patches(layer, layers) for layer in reasons):
            message += f". {_WHAT_CAN_BE_SWAPPED}"
        raise ValueError(message)
    reported = [why for each, why in reasons.items() if strided or isinstance(each, _POOLS)]
    return list(chosen), ", ".join(reported + functional)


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


def _reads_raw_input(convolution: Any, layers: Places) -> bool:
    """A guess: the model's first convolution, and others that take an image's few channels."""
    first = next(each for each in layers if isinstance(each, _CONVOLUTIONS))
    like_first = convolution.in_channels == first.in_channels <= _MAX_IMAGE_CHANNELS
    return convolution is first or like_first


def _embeds_patches(layer: Any, layers: Places) -> bool:
    tiles = isinstance(layer, _CONVOLUTIONS) and layer.kernel_size == layer.stride
    return tiles and _reads_raw_input(layer, layers)


def _reason_to_skip(layer: Any, layers: Places, named: bool) -> str | None:
    """`named` says that the user asked for this very layer."""
    kind = type(layer).__name__
    if not isinstance(layer, _CONVOLUTIONS):
        standard = any(original_class(layer).forward is each.forward for each in _POOLS + _UNPOOLS)
        return None if standard else f"{kind} has a forward method of its own"
    if not named and _embeds_patches(layer, layers):
        return "it embeds patches of the raw input"
    if not keeps_output_size(layer):
        return (
            f"its output would change size, with kernel_size={layer.kernel_size}, "
            f"stride={layer.stride}, padding={layer.padding} and dilation={layer.dilation}"
        )
    if named:
        return None
    how = "to convert it, name it in only= with strided=True"
    # Pooling subtracts the mean, and absolute intensity matters (in CT, say).
    if _reads_raw_input(layer, layers):
        return f"it seems to read the raw input; {how}"
    # Such a method may pad or stride by itself.
    if all(type(layer).forward is not each.forward for each in _CONVOLUTIONS):
        return f"{kind} has a forward method of its own; {how}"
    return None


def _pair_unpools(layers: Places, chosen: list[Any]) -> dict[Any, Any]:
    """Map each unpool that must be swapped to a pool with its kernel and stride."""
    groups: dict[Any, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for layer in layers:
        gives_indices = isinstance(layer, _POOLS) and layer.return_indices
        if (gives_indices or isinstance(layer, _UNPOOLS)) and _resamples(layer):
            window = parse_window(_dims(layer), layer.kernel_size, layer.stride, 0, 1)
            pools, unpools = groups[_dims(layer), window]
            (pools if gives_indices else unpools).append(layer)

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
        if any(_reason_to_skip(each, layers, named=True) for each in unpools):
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
        new = pool(old.stride, ceil_mode=rounds_up(old), **options)
    elif isinstance(old, _UNPOOLS):
        new = unpool(old.kernel_size, old.stride, old.padding, partner.dilation)
    else:
        window = old.kernel_size, old.stride, old.padding, old.dilation
        new = pool(*window, old.return_indices, old.ceil_mode, **options)

    _, owner, registered = where[0]
    has_statistics = getattr(new, "track_running_stats", False)
    if has_statistics and not _is_registered(where) and isinstance(owner, nn.Sequential):
        raise ValueError("it is in a plain list, where its running statistics would be lost")
    return new.train(old.training if registered else owner.training)


def _is_registered(where: list[places.Place]) -> bool:
    return any(place.registered for place in where)


def _add_to_state_dict(pool: nn.Module, place: places.Place) -> None:
    """The buffers of a pool in a plain list would miss `state_dict`, `to` and `eval`."""
    owner: Any = place.owner
    if pool.track_running_stats:
        owner.bpca_pools = nn.ModuleList([*getattr(owner, "bpca_pools", []), pool])
        owner.bpca_pools.training = owner.training
        return
    # The owner takes just the marker, since it may call every child that it has.
    names = (f"uses_bpca_{number}" for number in itertools.count())
    name = next(name for name in names if not hasattr(owner, name))
    owner.register_buffer(name, pool.get_buffer("uses_bpca").clone())
    owner.register_load_state_dict_pre_hook(functools.partial(_allow_missing, name))


def _allow_missing(
    name: str, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any
) -> None:
    state_dict.setdefault(prefix + name, module.get_buffer(name))


def _device(*modules: nn.Module) -> torch.device | None:
    tensors = (tensor for each in modules for tensor in (*each.parameters(), *each.buffers()))
    return next((tensor.device for tensor in tensors), None)
