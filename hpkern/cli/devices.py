"""Where the commands that apply a trained network run it."""

from typing import Annotated

import typer

Cpu = Annotated[bool, typer.Option("--cpu", help="Leave the GPU alone.")]


def chosen_device(cpu: bool) -> str:
    import torch

    return "cpu" if cpu or not torch.cuda.is_available() else "cuda"
