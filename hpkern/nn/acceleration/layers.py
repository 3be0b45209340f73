"""Faster methods for PyTorch's layers.

Each class here is mixed in ahead of a layer's own class. Where it cannot help it calls that one,
which then also raises the errors that users know. Under torch.compile only the convolutions differ,
since the compiler fuses the rest and decides for itself what to save.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from hpkern._runtime import torch_compat
from hpkern._runtime.memory import with_huge_pages
from hpkern.nn.acceleration import conv, norm, pool
from hpkern.ops.conv import functional as conv_functional
from hpkern.ops.conv.functional import Options, per_axis
from hpkern.ops.norm.primitives import KERNELS as NORM_KERNELS

CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d
NORMS = nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
ACTIVATIONS = nn.ReLU, nn.LeakyReLU, nn.PReLU
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d


class Accelerated(nn.Module):
    """What all accelerated layers share. Their classes are made by `accelerated_class`."""

    original: ClassVar[Any]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """pickle finds a class by its name, and this one has its original's."""
        return _new_layer, (self.original,), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets the original layer, with the same parameters."""
        layer = object.__new__(self.original)
        layer.__dict__ = self.__dict__
        return layer


class _AnyConvolution(Accelerated):
    # PyTorch's norms return contiguous tensors, and ours keep the layout. So in a model with norms,
    # an input that just happens to be channels-last would turn all later tensors channels-last too,
    # and break their `.view`. There the weights alone decide the layout.
    follows_weight_layout = False

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        if torch.compiler.is_compiling():
            backend = None if x.is_cpu else "reference"
            return conv_functional.convolution(x, weight, bias, options, backend)
        if self.follows_weight_layout and x.stride(-1) != 1:
            x = x if conv_functional.is_channels_last(weight) else x.contiguous()
        return _on_plain_tensor(conv.convolve, x, weight, bias, options)


class _Convolution(_AnyConvolution):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dims = len(self.kernel_size)
        if self.padding_mode == "zeros" and _is_usual(input, dims, weight):
            options = conv_functional.parse_options(
                dims, weight.shape, self.stride, self.padding, self.dilation, self.groups
            )
            if options is not None:
                return self._convolve(input, weight, bias, options)
        return self.original._conv_forward(self, input, weight, bias)


class _TransposedConvolution(_AnyConvolution):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if output_size is not None or not _is_usual(input, len(self.kernel_size), self.weight):
            return self.original.forward(self, input, output_size)
        options = Options(
            self.stride, self.padding, self.dilation, True, self.output_padding, self.groups
        )
        return self._convolve(input, self.weight, self.bias, options)


class _Norm(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        if self.takes(input):
            return self.with_activation(input, 1.0, may_overwrite=False)
        return self.original.forward(self, input)

    def takes(self: Any, x: Any) -> bool:
        if torch.compiler.is_compiling() or not isinstance(x, Tensor):
            return False
        if isinstance(self, nn.GroupNorm):
            dims, channels = x.ndim - 2, self.num_channels
        elif self.track_running_stats:
            return False
        else:
            dims, channels = self._get_no_batch_dim() - 1, self.num_features
        return (
            1 <= dims <= 3
            and _is_usual(x, dims, self.weight)
            and x.shape[1] == channels
            and x.shape[2:].numel() > 1
            and NORM_KERNELS.select_for_layer(x) != "reference"
        )

    def with_activation(self: Any, x: Tensor, slope: norm.Slope, may_overwrite: bool) -> Tensor:
        is_group_norm = isinstance(self, nn.GroupNorm)
        if is_group_norm and x.is_cuda and torch.is_autocast_enabled("cuda"):
            x = x.to(torch.promote_types(x.dtype, torch.float32))  # as autocast does
        groups = self.num_groups if is_group_norm else self.num_features
        return _on_plain_tensor(
            norm.normalize, x, groups, self.weight, self.bias, self.eps, slope, may_overwrite
        )


class _Activation(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not (self.takes(input) and input.requires_grad):
            return self.original.forward(self, input)
        original, in_place = (
            functools.partial(self.original.forward, self),
            getattr(self, "inplace", False),
        )
        if type(input) is Tensor:
            return norm.activate(input, self.slope(), in_place, original)
        # A subclass, such as MONAI's MetaTensor, is an alias of the tensor that the norm returned.
        base = torch_compat.view_base(input)
        if in_place and base is not None and norm.can_stand_for(base, input):
            return handle_torch_function(
                lambda _: norm.activate(base, self.slope(), True, original), (input,), input
            )
        return original(input)

    def takes(self, x: Any) -> bool:
        if not isinstance(x, Tensor) or x.ndim < 3:
            return False
        if not isinstance(self, nn.PReLU):
            return _is_usual(x, x.ndim - 2, None)
        if not _is_usual(x, x.ndim - 2, self.weight) or self.weight.numel() not in (1, x.shape[1]):
            return False
        autocasts = torch.is_autocast_enabled(x.device.type)
        return x.dtype == (
            torch.get_autocast_dtype(x.device.type) if autocasts else self.weight.dtype
        )

    def slope(self) -> norm.Slope:
        if isinstance(self, nn.PReLU):
            return self.weight
        return self.negative_slope if isinstance(self, nn.LeakyReLU) else 0.0


class _Sequential(Accelerated):
    """Nobody else sees what its layers pass on. So a norm and its activation can be one pass, which
    in inference can overwrite the output of the convolution before it."""

    def forward(self: Any, input: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.original.forward(self, input)
        layers, index = list(_flattened(self)), 0
        while index < len(layers):
            layer, last = layers[index], _activation_of(layers, index)
            if last is not None and layer.takes(input) and layers[last].takes(input):
                is_private = index > 0 and _returns_fresh_tensor(layers[index - 1])
                input = layer.with_activation(input, layers[last].slope(), is_private)
                index = last + 1
            else:
                input, index = layer(input), index + 1
        return input


def _flattened(container: Any) -> Iterator[Any]:
    """MONAI keeps a block's norm and activation in a container of their own."""
    for layer in container:
        if isinstance(layer, _Sequential) and _only_runs_forward(layer):
            yield from _flattened(layer)
        else:
            yield layer


def _activation_of(layers: list[nn.Module], index: int) -> int | None:
    """If layer `index` is a norm that can also do the activation after it, that one's index."""
    if not isinstance(layers[index], _Norm):
        return None
    for last, layer in enumerate(layers[index:], index):
        if not _only_runs_forward(layer):
            return None
        if isinstance(layer, _Activation):
            return last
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
        dims = 3 if isinstance(self, nn.MaxPool3d) else 2
        if self.return_indices or torch.compiler.is_compiling() or not _is_usual(input, dims, None):
            return self.original.forward(self, input)
        kernel_size, stride, padding, dilation = (
            per_axis(size, dims)
            for size in (self.kernel_size, self.stride, self.padding, self.dilation)
        )
        window = pool.Window(kernel_size, stride, padding, dilation, self.ceil_mode)
        return _on_plain_tensor(pool.max_pool, input, window)


class _UpCat(Accelerated):
    """The decoder block of MONAI's BasicUNet. It pads the enlarged tensor to its skip connection's
    size, and where that adds nothing it still makes a copy and saves the original."""

    def forward(self: Any, x: Tensor, x_e: Tensor | None) -> Tensor:
        if x_e is None or torch_compat.is_tracing() or not (_is_real(x) and _is_real(x_e)):
            return self.original.forward(self, x, x_e)
        if x_e.shape[2:] != tuple(2 * size for size in x.shape[2:]):
            return self.original.forward(self, x, x_e)
        return self.convs(_concatenate(x_e, self.upsample(x)))


def _concatenate(first: Tensor, second: Tensor) -> Tensor:
    """Along the channels; in inference into huge pages, which is over twice as fast."""
    pair = first, second
    is_plain = all(torch_compat.is_plain(each) and each.is_contiguous() for each in pair)
    is_inference = not (torch.is_grad_enabled() or torch_compat.in_function_transform())
    if not (is_inference and is_plain and first.dtype == second.dtype):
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


@functools.cache
def accelerated_class(original: type) -> type[Accelerated] | None:
    """A subclass of a layer's class, with the same name; or None if there is nothing to gain."""
    found: type[Accelerated] | None = _MIXINS_BY_NAME.get((original.__module__, original.__name__))
    for standard, mixin in _MIXINS.items():
        # A subclass that computes something of its own is left alone. For a convolution it is
        # enough that it still goes through `_conv_forward`.
        method = "_conv_forward" if mixin is _Convolution else "forward"
        if issubclass(original, standard) and getattr(original, method) is getattr(
            standard, method
        ):
            found = mixin
    if found is None:
        return None
    members = {"original": original, "__module__": original.__module__}
    return type(original.__name__, (found, original), members)


def original_class(layer: nn.Module) -> type[nn.Module]:
    """The class that a layer had before `accelerate`."""
    return layer.original if isinstance(layer, Accelerated) else type(layer)


def _new_layer(original: type) -> nn.Module:
    return object.__new__(accelerated_class(original) or original)


def _is_real(x: Any) -> bool:
    """Whether it is a tensor with values of its own, and no stand-in such as a fake or a proxy."""
    return isinstance(x, Tensor) and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def _is_usual(x: Any, dims: int, parameter: Tensor | None) -> bool:
    """Whether this is a batch of floats, outside any transform that needs PyTorch's own layers."""
    if not isinstance(x, Tensor) or torch_compat.is_exporting():
        return False
    if x.ndim != dims + 2 or not x.is_floating_point() or not (x.is_cpu or x.is_cuda):
        return False
    if torch.compiler.is_compiling():
        return True
    if parameter is not None and (parameter.device != x.device or not _is_real(parameter)):
        return False
    is_dense = x.layout == torch.strided and not x.is_nested
    return _is_real(x) and is_dense and x.numel() > 0 and not torch_compat.in_function_transform()


def _on_plain_tensor(function: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Call function(x, ...) so that a subclass, such as MONAI's MetaTensor, can wrap the result."""
    if type(x) is Tensor or type(x) is nn.Parameter:
        return function(x, *arguments)
    return handle_torch_function(lambda x: function(x.as_subclass(Tensor), *arguments), (x,), x)
