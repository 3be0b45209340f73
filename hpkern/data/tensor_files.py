"""Files of `torch.save`, whose failures become one line that names the file and the cause."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hpkern.data.folders import first_few


def save_tensors(data: object, path: Path) -> None:
    """As `torch.save`, but a failed write raises the OSError that caused it."""
    with path.open("wb") as file:
        try:
            torch.save(data, file)
        except RuntimeError as error:  # PyTorch's complaint that it cannot close the archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def load_tensors(path: Path) -> Any:
    """Tensors and plain data, on the CPU. Nothing in the file is run."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError(f"cannot read {path}: the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"cannot read {path}: it is a Git LFS pointer; run `git lfs pull`")
    try:
        if start.startswith(b"PK"):
            _verify_checksums(path)
        return torch.load(path, "cpu", weights_only=True)
    except zipfile.BadZipFile as error:
        raise ValueError(f"cannot read {path}: it is truncated or damaged") from error
    except MemoryError:
        raise
    except Exception as error:  # unpickling other bytes can raise nearly anything
        raise ValueError(
            f"cannot read {path}: it is damaged, or is not a PyTorch file of plain tensors"
        ) from error


def load_weights(network: nn.Module, path: Path) -> None:
    """Load a state_dict into a newly built network. It must fit, and must be finite."""
    weights, initial = load_tensors(path), network.state_dict()
    if not isinstance(weights, dict):
        raise ValueError(f"cannot use {path}: expected a state_dict, got {type(weights).__name__}")
    # A buffer that starts as NaN or infinity uses that to mean "not set yet".
    unusable = [
        name
        for name, value in weights.items()
        if _is_not_finite(value) and not _is_not_finite(initial.get(name))
    ]
    if unusable:
        raise ValueError(f"cannot use {path}: there is NaN or infinity in {first_few(unusable)}")
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split()).partition(": ")[2]
        raise ValueError(f"cannot use {path}: it is for another network ({cause:.200})") from error


def _verify_checksums(path: Path) -> None:
    """PyTorch writes a CRC for each tensor, but does not check it when it loads."""
    with zipfile.ZipFile(path) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"the checksum of {damaged} fails")


def _is_not_finite(value: object) -> bool:
    return isinstance(value, Tensor) and not value.isfinite().all()
