"""Faster methods for PyTorch's layers.

Each class here is mixed in ahead of a layer's own class. Where it cannot help it calls that one,
which then also raises the errors that users know. Under torch.compile only the convolutions differ,
since the compiler fuses the rest and decides for itself what to save.

Helpers are functions rather than methods, whose names could clash with a user's subclass.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from hpkern._runtime import torch_compat
from hpkern._runtime.memory import with_huge_pages
from hpkern.nn.acceleration import conv, eligibility, norm, pool
from hpkern.ops.conv.functional import Options, parse_options, per_axis

CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d
NORMS = nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
ACTIVATIONS = nn.ReLU, nn.LeakyReLU, nn.PReLU
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d


class Accelerated(nn.Module):
    """What all accelerated layers share. Their classes are made by `accelerated_class`."""

    _original_class: ClassVar[Any]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """pickle finds a class by its name, and this one has its original's."""
        return _new_layer, (self._original_class,), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets the original layer, with the same parameters."""
        layer = object.__new__(self._original_class)
        layer.__dict__ = self.__dict__
        return layer


class _Convolution(Accelerated):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if eligibility.convolution(self, input):
            options = parse_options(
                input.ndim - 2, weight.shape, self.stride, self.padding, self.dilation, self.groups
            )
            if options is not None:
                return _convolve(input, weight, bias, options)
        return self._original_class._conv_forward(self, input, weight, bias)


class _TransposedConvolution(Accelerated):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if output_size is not None or not eligibility.convolution(self, input):
            return self._original_class.forward(self, input, output_size)
        stride, padding, dilation, output_padding = [
            per_axis(size, input.ndim - 2)
            for size in (self.stride, self.padding, self.dilation, self.output_padding)
        ]
        options = Options(stride, padding, dilation, True, output_padding, self.groups)
        return _convolve(input, self.weight, self.bias, options)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    if torch.compiler.is_compiling():
        return conv.convolve_compiled(x, weight, bias, options)
    return _on_plain_tensor(conv.convolve, x, weight, bias, options)


class _Norm(Accelerated):
    # Set by `accelerate` in a model with channels-last weights, whose tensors should stay so.
    _keeps_layout = False

    def forward(self, input: Tensor) -> Tensor:
        if eligibility.norm(self, input):
            return _normalize(self, input, 1.0, may_overwrite=False)
        return self._original_class.forward(self, input)


def _normalize(layer: Any, x: Tensor, slope: norm.Slope, may_overwrite: bool) -> Tensor:
    is_group_norm = isinstance(layer, nn.GroupNorm)
    if is_group_norm and x.is_cuda and torch.is_autocast_enabled("cuda"):
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # as autocast does
    if not (layer._keeps_layout or x.is_contiguous()):
        # The kernels return their input's layout. Of PyTorch's, only the CPU's group norm does.
        keeps = is_group_norm and x.is_cpu
        layout = torch_compat.suggest_memory_format(x) if keeps else torch.contiguous_format
        x = x.contiguous(memory_format=layout)
    groups = layer.num_groups if is_group_norm else layer.num_features
    return _on_plain_tensor(
        norm.normalize, x, groups, layer.weight, layer.bias, layer.eps, slope, may_overwrite
    )


class _Activation(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        if not (eligibility.activation(self, input) and input.requires_grad):
            return self._original_class.forward(self, input)
        original = functools.partial(self._original_class.forward, self)
        in_place = getattr(self, "inplace", False)
        if type(input) is Tensor:
            return norm.activate(input, _slope(self), in_place, original)
        # A subclass, such as MONAI's MetaTensor, is an alias of the tensor that the norm returned.
        base = torch_compat.view_base(input)
        if in_place and base is not None and norm.can_stand_for(base, input):
            return handle_torch_function(
                lambda _: norm.activate(base, _slope(self), True, original), (input,), input
            )
        return original(input)


def _slope(activation: nn.Module) -> norm.Slope:
    if isinstance(activation, nn.PReLU):
        return activation.weight
    return activation.negative_slope if isinstance(activation, nn.LeakyReLU) else 0.0


class _Sequential(Accelerated):
    """Nobody else sees what its layers pass on. So a norm and its activation can be one pass, which
    in inference can overwrite the output of the convolution before it."""

    def forward(self, input: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._original_class.forward(self, input)
        layers, index = list(_flattened(self)), 0
        while index < len(layers):
            last = _fusable_activation(layers, index, input)
            if last is None:
                input, index = layers[index](input), index + 1
            else:
                is_private = index > 0 and _returns_fresh_tensor(layers[index - 1])
                input = _normalize(layers[index], input, _slope(layers[last]), is_private)
                index = last + 1
        return input


def _flattened(container: Any) -> Iterator[nn.Module]:
    """MONAI keeps a block's norm and activation in a container of their own."""
    for layer in container:
        if isinstance(layer, _Sequential) and _only_runs_forward(layer):
            yield from _flattened(layer)
        else:
            yield layer


def _fusable_activation(layers: list[nn.Module], index: int, x: Any) -> int | None:
    """If layer `index` is a norm that can also do the activation after it, that one's index."""
    if not (isinstance(layers[index], _Norm) and eligibility.norm(layers[index], x)):
        return None
    for last, layer in enumerate(layers[index:], index):
        if not _only_runs_forward(layer):
            return None
        if isinstance(layer, _Activation):
            return last if eligibility.activation(layer, x) else None
        is_idle_dropout = type(layer) in _DROPOUTS and not (layer.training and layer.p)
        if last > index and not (is_idle_dropout or type(layer) is nn.Identity):
            return None
    return None


def _returns_fresh_tensor(layer: nn.Module) -> bool:
    return original_class(layer) in CONVOLUTIONS and _only_runs_forward(layer)


def _only_runs_forward(layer: nn.Module) -> bool:
    """Whether calling the layer runs its class's `forward`, and nothing that could watch it."""
    return not torch_compat.has_hooks(layer) and "forward" not in vars(layer)


class _MaxPool(Accelerated):
    def forward(self: Any, input: Tensor) -> Any:
        if not eligibility.max_pool(self, input):
            return self._original_class.forward(self, input)
        kernel_size, stride, padding, dilation = [
            per_axis(size, input.ndim - 2)
            for size in (self.kernel_size, self.stride, self.padding, self.dilation)
        ]
        window = pool.Window(kernel_size, stride, padding, dilation, self.ceil_mode)
        return _on_plain_tensor(pool.max_pool, input, window)


class _UpCat(Accelerated):
    """The decoder block of MONAI's BasicUNet. It pads the enlarged tensor to its skip connection's
    size, and where that adds nothing it still makes a copy and saves the original."""

    def forward(self: Any, x: Tensor, x_e: Any) -> Tensor:
        if eligibility.is_eager(x_e) and x_e.shape[2:] == tuple(2 * size for size in x.shape[2:]):
            return self.convs(_concatenate(x_e, self.upsample(x)))
        return self._original_class.forward(self, x, x_e)


def _concatenate(first: Tensor, second: Tensor) -> Tensor:
    """Along the channels; in inference into huge pages, which is over twice as fast."""
    pair = first, second
    is_plain = all(torch_compat.is_plain(each) and each.is_contiguous() for each in pair)
    if torch.is_grad_enabled() or not is_plain or first.dtype != second.dtype:
        return torch.cat(pair, 1)
    out = first.new_empty(len(first), first.shape[1] + second.shape[1], *first.shape[2:])
    return torch.cat(pair, 1, out=with_huge_pages(out))


_MIXINS: dict[type[nn.Module], type[Accelerated]] = {
    **dict.fromkeys((nn.Conv2d, nn.Conv3d), _Convolution),
    **dict.fromkeys((nn.ConvTranspose2d, nn.ConvTranspose3d), _TransposedConvolution),
    **dict.fromkeys(NORMS, _Norm),
    **dict.fromkeys(ACTIVATIONS, _Activation),
    **dict.fromkeys((nn.MaxPool2d, nn.MaxPool3d), _MaxPool),
    nn.Sequential: _Sequential,
}
# Those of other packages, which we do not import.
_MIXINS_BY_NAME = {("monai.networks.nets.basic_unet", "UpCat"): _UpCat}


def accelerated_class(layer: nn.Module) -> type[nn.Module]:
    """A faster subclass of a layer's class, with the same name; or else the class itself."""
    original: type = type(layer)
    return _subclass(original)


@functools.cache
def _subclass(original: type) -> type[nn.Module]:
    found: type[Accelerated] | None = _MIXINS_BY_NAME.get((original.__module__, original.__name__))
    for standard, mixin in _MIXINS.items():
        if issubclass(original, standard) and _computes_as(standard, original):
            found = mixin
    if found is None:
        return original
    members = {"_original_class": original, "__module__": original.__module__}
    metaclass = type("EqualToOriginal", (_EqualToOriginal, type(original)), {})
    return metaclass(original.__name__, (found, original), members)


class _EqualToOriginal(type):
    """Makes an accelerated class equal to its original, for tools that look a layer's type up in a
    table. Captum's DeepLift and quantisation would otherwise pass over it without a word."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is vars(cls).get("_original_class", cls)

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_original_class", cls))


def _computes_as(standard: type, subclass: type) -> bool:
    """Whether a subclass inherits every method that our own replace or go around."""
    if standard in (nn.Conv2d, nn.Conv3d):
        methods = ["_conv_forward"]
    else:
        methods = ["__call__", "forward", "_apply_instance_norm"]
    return all(getattr(subclass, name, None) is getattr(standard, name, None) for name in methods)


def original_class(layer: nn.Module) -> type[nn.Module]:
    """The class that a layer had before `accelerate`."""
    return layer._original_class if isinstance(layer, Accelerated) else type(layer)


def _new_layer(original: type) -> nn.Module:
    """Pickled models name this function, so it must keep its name and its module."""
    return object.__new__(_subclass(original))


def _on_plain_tensor(function: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Call function(x, ...) so that a subclass, such as MONAI's MetaTensor, can wrap the result."""
    if type(x) is Tensor or type(x) is nn.Parameter:
        return function(x, *arguments)
    return handle_torch_function(lambda x: function(x.as_subclass(Tensor), *arguments), (x,), x)
