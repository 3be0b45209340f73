"""The public function."""

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from hpkern.nn import places
from hpkern.nn.acceleration import layers
from hpkern.ops.conv.functional import is_channels_last


def accelerate(model: nn.Module) -> list[str]:
    """Make a network faster and lighter, in place, and return the names of the layers it changed.

    The model computes what it did, to rounding, and keeps its parameters, `state_dict`, hooks and
    memory layout. Each changed layer becomes an instance of a subclass of its own class.

    - On a CPU, convolutions and transposed convolutions use Winograd's method where it is faster.
    - Instance and group norms run in one kernel with a ReLU, LeakyReLU or PReLU that follows.
    - Convolutions make such a block's output again in the backward pass instead of saving it, and
      max pooling saves only its indices.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    found = {layer: where for layer, where in places.find(model).items() if _can_change(layer)}
    has_norms = any(isinstance(layer, layers.NORMS) for layer in found)
    weights = [each for each in model.parameters() if not is_lazy(each) and each.ndim >= 4]
    keeps_layout = any(is_channels_last(each) for each in weights)
    changed = []
    for layer, where in found.items():
        if _can_gain(layer, has_norms):
            layer.__class__ = layers.accelerated_class(layer)
            if keeps_layout and isinstance(layer, layers.NORMS):
                vars(layer)["_keeps_layout"] = True
            changed.append(where[0].name)
    return changed


def _can_change(layer: nn.Module) -> bool:
    """Lazy and parametrised layers change their own class later, and would lose or trip on ours."""
    if isinstance(layer, layers.Accelerated | LazyModuleMixin) or "forward" in vars(layer):
        return False
    is_known = layers.accelerated_class(layer) is not type(layer)
    return is_known and not parametrize.is_parametrized(layer)


def _can_gain(layer: nn.Module, model_has_norms: bool) -> bool:
    """Asking on every call takes microseconds, which add up in a network of small layers."""
    if isinstance(layer, nn.Sequential):
        inner = (each if isinstance(each, nn.Sequential) else [each] for each in layer)
        holds_norm = any(isinstance(each, layers.NORMS) for group in inner for each in group)
        return model_has_norms and holds_norm
    if isinstance(layer, layers.ACTIVATIONS):
        return model_has_norms
    if isinstance(layer, layers.CONVOLUTIONS) and not model_has_norms:
        return layer.groups == 1 and layer.kernel_size != (1, 1)
    return True
