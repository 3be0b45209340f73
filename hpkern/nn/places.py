"""Finding and replacing a model's layers, also those in plain lists, tuples and dicts."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Place(NamedTuple):
    """One reference to a layer. An unregistered one is in a plain list, tuple or dict."""

    name: str
    owner: nn.Module
    registered: bool


def find(model: nn.Module) -> dict[nn.Module, list[Place]]:
    """Each layer with all its places. Unregistered layers are listed but not looked into."""
    places: dict[nn.Module, list[Place]] = {}
    owners = dict(model.named_modules(remove_duplicate=False))
    for name, layer in owners.items():
        places.setdefault(layer, []).append(Place(name, owners[name.rpartition(".")[0]], True))
    for prefix, owner in owners.items():
        for key, value in _plain_attributes(owner).items():
            for name, each in _reachable(f"{prefix}.{key}" if prefix else key, value):
                if isinstance(each, nn.Module):
                    places.setdefault(each, []).append(Place(name, owner, False))
    return places


def replace(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Put each new layer wherever the old one is, so that a shared layer stays shared.

    Lists and dicts are changed in place, since the model may hold them under several names.
    """
    for owner in list(model.modules()):
        attributes = _plain_attributes(owner)
        for _, holder in list(_reachable("", [owner._modules, attributes])):
            for key, old in _entries(holder) if isinstance(holder, list | dict) else ():
                if (new := _replaced(old, replacements)) is not old:
                    holder[key] = new
        vars(owner).update(attributes)


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if key not in _MODULE_INTERNALS}


def _entries(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) or type(value) is tuple else []


def _reachable(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The layers and containers within a value, in order. A container may hold itself."""
    pending, seen = [(name, value)], set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, nn.Module) or id(value) not in seen:
            seen.add(id(value))
            yield name, value
            pending += [
                (f"{name}.{key}", each)
                for key, each in reversed(_entries(value))
                if isinstance(each, nn.Module | dict | list | tuple)
            ]


def _replaced(value: Any, replacements: Mapping[nn.Module, nn.Module]) -> Any:
    if isinstance(value, nn.Module):
        return replacements.get(value, value)
    if type(value) is not tuple:
        return value
    new = tuple(_replaced(each, replacements) for each in value)
    return value if all(map(operator.is_, new, value)) else new
