"""The options that several commands share."""

import os
from typing import Annotated

import typer

Cpu = Annotated[bool, typer.Option("--cpu", help="Run on the CPU even if there is a GPU.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace earlier results. Inputs are never replaced.")
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Leave out the inputs whose results are in --out.")
]
Shard = Annotated[
    str | None,
    typer.Option(
        metavar="I/N",
        help="Take only the I-th of N equal shares of the inputs.",
        show_default="this process's, under torchrun or srun",
    ),
]
Force = Annotated[
    bool,
    typer.Option("--force", help="Take a scan that is blank, or unlike the run's training data."),
]


def chosen_device(cpu: bool) -> str:
    """The processes that torchrun or srun starts on one machine take its GPUs in turn."""
    import torch

    if cpu or not torch.cuda.is_available():
        return "cpu"
    local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    return f"cuda:{local_rank % torch.cuda.device_count()}"
