"""Giving a forward pass that gradient checkpointing recomputes the basis that it first had."""

import weakref
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.library import define_operator, is_traced

_CALLS_KEPT = 256


def in_backward_pass() -> bool:
    """True while gradient checkpointing recomputes a forward pass. FSDP asks in the same way."""
    return torch._C._current_graph_task_id() != -1


def copy_basis(mean: Tensor, components: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From a layer's buffers to (1, K) and (1, r, K)."""
    options: Any = {"dtype": dtype, "copy": True, "memory_format": torch.contiguous_format}
    return mean.unsqueeze(0).to(**options), components.unsqueeze(0).to(**options)


def basis_of_step(mean: Tensor, components: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`copy_basis` for a training step, which moves the buffers before its backward pass."""
    return (_opaque if is_traced() else _recalled)(mean, components, dtype)


class _History:
    """A layer's recent bases, each under a random ticket.

    A shared layer can run many times before one backward pass. Checkpointing restores the random
    state before it recomputes, so each call draws its own ticket again.
    """

    def __init__(self) -> None:
        self._bases: dict[int, tuple[Tensor, Tensor]] = {}
        self._calls_since_recall = 0

    def remember(self, ticket: int, basis: tuple[Tensor, Tensor]) -> None:
        self._bases.pop(ticket, None)
        self._bases[ticket] = basis
        self._calls_since_recall += 1
        if len(self._bases) > _CALLS_KEPT:
            del self._bases[next(iter(self._bases))]

    def recall(self, ticket: int) -> tuple[Tensor, Tensor]:
        basis = self._bases.get(ticket)
        if basis is None and self._calls_since_recall == 1:
            basis = next(reversed(self._bases.values()))
        if basis is None:
            raise RuntimeError(
                "cannot tell which call of a BPCA layer gradient checkpointing is recomputing. "
                "Call the layer once for each backward pass, or checkpoint outside torch.compile "
                f"with preserve_rng_state=True and at most {_CALLS_KEPT} calls"
            )
        self._calls_since_recall = 0
        return basis


# Kept by buffer and not by layer, because a compiled graph knows only the buffer.
_HISTORIES: weakref.WeakKeyDictionary[torch.UntypedStorage, _History] = weakref.WeakKeyDictionary()


def _recalled(mean: Tensor, components: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    history = _HISTORIES.setdefault(mean.untyped_storage(), _History())
    ticket = int(torch.randint(2**62, (), device="cpu"))
    if in_backward_pass():
        return history.recall(ticket)
    basis = copy_basis(mean, components, dtype)
    history.remember(ticket, basis)
    return basis


def _recalled_copy(mean: Tensor, components: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    mean, components = _recalled(mean, components, dtype)
    return mean.clone(), components.clone()  # Inductor reuses an output's memory


# Left to itself the compiler would save nothing, and copy the buffers again after they have moved.
_opaque = define_operator("bpca_basis_of_step", _recalled_copy, copy_basis)
