"""Every private PyTorch API that hpkern uses, each behind a function that says what it answers.

tests/runtime/test_torch_compat.py checks them, and CI runs it on the oldest and newest PyTorch.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree

Function = TypeVar("Function", bound=Callable[..., object])

pytree = _pytree
"""Walks nested tuples, lists and dicts, as torchvision's transforms do."""

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_tracing() -> bool:
    """Whether torch.compile, torch.export or torch.jit.trace is recording a graph."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def is_exporting() -> bool:
    """Whether the graph being recorded will leave this process, by torch.export or jit.trace."""
    # In PyTorch 2.11 the public torch.compiler.is_exporting() is also true under torch.compile.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def in_dispatch_mode() -> bool:
    """Whether a TorchDispatchMode, such as FakeTensorMode, is watching operator calls."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_function_transform() -> bool:
    """Whether forward-mode differentiation or a torch.func transform is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def in_backward_pass() -> bool:
    """True while autograd runs, which is when gradient checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


def may_be_recomputed() -> bool:
    """Whether this may be the forward pass of a checkpointed region.

    Non-reentrant checkpointing installs saved-tensor hooks. The reentrant kind runs its region
    inside an autograd.Function, which turns forward-mode differentiation off.
    """
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return saved_tensor_pack_hook() is not None or in_function


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are simply those in memory at its address."""
    return (
        type(tensor) in _PLAIN_TYPES
        and torch._C._has_storage(tensor)
        and not (tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())
    )


def without_subclass(tensor: Tensor) -> Tensor:
    """A view of a subclass that only adds attributes, such as MONAI's MetaTensor, as a Tensor."""
    kind = type(tensor)
    if kind in _PLAIN_TYPES or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor
    return tensor.as_subclass(Tensor)


def assert_async(condition: Tensor, message: str) -> None:
    """Fail if a one-element tensor is zero. On a GPU this does not wait for the stream."""
    torch._assert_async(condition, message)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def current_cuda_device() -> int:
    """`torch.cuda.current_device`, without its initialisation checks."""
    return torch._C._cuda_getDevice()


def current_cuda_stream(device_index: int) -> int:
    """The address of the device's current stream, read as Inductor's generated code reads it."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def keep_gpu_busy(cycles: int) -> None:
    """Queue a kernel that only waits, so that a benchmark's launches can line up behind it."""
    torch.cuda._sleep(cycles)


def compiler_is_imported() -> bool:
    """If not, nothing is compiled, and asking torch.compiler would cost seconds of importing."""
    return "torch._dynamo" in sys.modules


def saved_tensor_pack_hook() -> Callable[[Tensor], object] | None:
    """The pack hook of the innermost `torch.autograd.graph.saved_tensors_hooks`, if any."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def packed_tensors(ctx: Any) -> list[object]:
    """A Function's saved tensors as any pack hook left them. No unpack hook is called."""
    return [each.data for each in ctx._raw_saved_tensors]


def suggest_memory_format(tensor: Tensor) -> torch.memory_format:
    """The layout that PyTorch's kernels take a tensor to have."""
    return torch._prims_common.suggest_memory_format(tensor)


def convolution_is_contiguous(x: Tensor, weight: Tensor, *options: Any) -> bool:
    """Whether `torch.convolution(x, weight, None, *options)` would return a contiguous tensor."""
    backend = torch._C._select_conv_backend(x, weight, None, *options)
    layout = torch._C._conv_determine_backend_memory_format(x, weight, backend)
    return layout == torch.contiguous_format


def version(tensor: Tensor) -> int:
    """How often the tensor, or any view of the same memory, has been changed in place."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if any."""
    return tensor._base


def concatenated_axis(node: Any) -> int:
    """The `dim` of the torch.cat whose autograd node this is. A negative one comes out as huge."""
    return node._saved_dim


def is_wanted(node: torch.autograd.graph.Node | None) -> bool:
    """Whether the backward pass that is running needs the gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses to answer for a leaf that torch.autograd.grad was asked for.
        return True


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module does more than call its `forward`."""
    everyones = torch.nn.modules.module._has_any_global_hook()
    return bool(
        everyones
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
