"""The options that several commands share."""

from typing import Annotated

import typer

Cpu = Annotated[bool, typer.Option("--cpu", help="Run on the CPU even if there is a GPU.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace earlier results. Inputs are never replaced.")
]


def chosen_device(cpu: bool) -> str:
    import torch

    return "cpu" if cpu or not torch.cuda.is_available() else "cuda"
