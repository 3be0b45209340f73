"""The options that several commands share."""

from typing import Annotated

import typer

Cpu = Annotated[bool, typer.Option("--cpu", help="Run on the CPU even if there is a GPU.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace earlier results. Inputs are never replaced.")
]
Force = Annotated[
    bool,
    typer.Option("--force", help="Take a scan that is blank, or unlike the run's training data."),
]


def chosen_device(cpu: bool) -> str:
    import torch

    return "cpu" if cpu or not torch.cuda.is_available() else "cuda"
