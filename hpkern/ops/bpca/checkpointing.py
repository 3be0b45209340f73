"""Running statistics under gradient checkpointing.

Checkpointing repeats a forward pass during the backward pass. By then the running basis has moved,
perhaps several times if the layer is shared, but the repeat must project on the basis that the
original call had. So a layer keeps a history of its recent calls, and a repeat finds its own by a
fingerprint of its input.

The history is a tensor with a row for each call, newest first:
(call number, fingerprint, mean, components). The layer owns it, so no operator keeps any memory.
"""

import itertools

import torch
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.operators import operator

_MAX_CALLS, _MAX_HISTORY_VALUES = 256, 2**16
_FINGERPRINT_SAMPLES = 8  # along the channels and each spatial axis

_calls = itertools.count()
_MAX_CALL_NUMBER = 2**24  # Float32 counts no further. Numbers begin at 1; an unused row has 0.
# The latest calls that have been repeated, as an ordered set. The history cannot say this, because
# a compiled backward pass writes only to a copy of it.
_repeated: dict[int, None] = {}
_MAX_REPEATED = 2**16


def empty_history(components: Tensor) -> Tensor:
    """For a layer whose running components are these."""
    rank, taps = components.shape
    width = 2 + (1 + rank) * taps
    calls = min(max(_MAX_HISTORY_VALUES // width, 2), _MAX_CALLS)
    return components.new_zeros(calls, width)


def copy_basis(mean: Tensor, components: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From a layer's buffers to (1, K) and (1, r, K)."""
    layout = torch.contiguous_format
    return (
        mean.unsqueeze(0).to(dtype, copy=True, memory_format=layout),
        components.unsqueeze(0).to(dtype, copy=True, memory_format=layout),
    )


def basis_for_training(
    x: Tensor, mean: Tensor, components: Tensor, history: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A copy of the buffers, or if this call is a repeat, of what they were the first time."""
    mean, components = _opaque_copy(mean, components, dtype)
    if torch_compat.is_exporting():
        return mean, components
    # A compiled graph cannot know whether its caller will checkpoint it.
    if (
        torch.compiler.is_compiling()
        or torch_compat.in_backward_pass()
        or torch_compat.may_be_recomputed()
    ):
        _record_or_restore(x.detach(), mean, components, history)
    return mean, components


# The compiler would not save a plain copy, but make it again after the buffers have moved.
_opaque_copy = operator("bpca_basis_of_step")(copy_basis)
_opaque_copy.register_fake(copy_basis)


@operator("bpca_record_or_restore", mutates=("mean", "components", "history"))
def _record_or_restore(x: Tensor, mean: Tensor, components: Tensor, history: Tensor) -> None:
    """Add a call's basis to the history. In a repeat, replace the basis by the recorded one."""
    fingerprint = _fingerprint(x, history.dtype)
    if not torch_compat.in_backward_pass():
        number = fingerprint.new_full((1,), 1 + next(_calls) % _MAX_CALL_NUMBER)
        row = torch.cat([number, fingerprint, mean.flatten(), components.flatten()])
        history.copy_(torch.cat([row[None], history[:-1]]))
        return
    row = history[_find_call(history, fingerprint)]
    mean.copy_(row[2 : 2 + mean.numel()].view_as(mean))
    components.copy_(row[2 + mean.numel() :].view_as(components))


_record_or_restore.register_fake(lambda *_: None)


def _fingerprint(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A weighted sum of a lattice of voxels. Unequal weights tell flipped inputs apart."""
    c, d, h, w = (-(-size // _FINGERPRINT_SAMPLES) for size in x.shape[1:])
    sample = x[:, ::c, ::d, ::h, ::w].flatten().to(dtype).nan_to_num(0, 0, 0)
    weights = torch.arange(len(sample), dtype=dtype, device=x.device).sin()
    return (sample * weights).sum(0, keepdim=True)


def _find_call(history: Tensor, fingerprint: Tensor) -> int:
    """The row of the call that is being repeated."""
    history = history.cpu()
    numbers = history[:, 0].long().tolist()
    pending = [row for row, number in enumerate(numbers) if number > 0 and number not in _repeated]
    matches = (history[:, 1] == fingerprint.cpu()) & (history[:, 0] > 0)
    same_input = matches.nonzero().flatten().tolist()
    candidates = (
        [row for row in same_input if row in pending]
        or same_input[:1]  # a second backward pass, or nested checkpoints
        or pending  # The layers before this one did not repeat their results exactly.
    )
    if not candidates or (history[candidates, 2:] != history[candidates[0], 2:]).any():
        raise RuntimeError(
            "cannot tell which call of a BPCA layer with running statistics gradient checkpointing "
            f"is repeating. Before each backward pass, call the layer at most {len(history)} "
            "times and on differing inputs, or move it out of the checkpointed region"
        )
    _repeated[numbers[candidates[0]]] = None
    if len(_repeated) > _MAX_REPEATED:
        del _repeated[next(iter(_repeated))]
    return candidates[0]
