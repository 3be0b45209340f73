"""The processes of a run, their devices, and evaluation shared between them."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import lightning
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities import move_data_to_device
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import distributed, nn

from hpkern._runtime import torch_compat
from hpkern.recipes.runner.batches import Collate, loader
from hpkern.recipes.runner.seeds import seeded
from hpkern.recipes.settings import RecipeSettings

_Result = TypeVar("_Result")


class Machine:
    def __init__(self, settings: RecipeSettings) -> None:
        """Start the other processes, unless torchrun or a scheduler has."""
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        has_gpu = torch.cuda.is_available()
        if settings.accelerator == "cuda" and not has_gpu:
            raise ValueError("--accelerator is cuda, but PyTorch finds no GPU")
        devices, nodes = settings.devices, settings.nodes
        if distributed.is_torchelastic_launched():
            devices = int(os.environ["LOCAL_WORLD_SIZE"])
            nodes = int(os.environ["WORLD_SIZE"]) // devices
        on_gpu = has_gpu and settings.accelerator != "cpu"
        if on_gpu and devices > (gpus := torch.cuda.device_count()):
            raise ValueError(f"the run asks for {devices} devices, but PyTorch finds {gpus} GPUs")
        self.processes, self.workers = devices * nodes, settings.workers
        self.layout: dict[str, Any] = {
            "accelerator": "cuda" if on_gpu else "cpu",
            "devices": devices,
            "num_nodes": nodes,
        }
        self._fabric = lightning.Fabric(
            **self.layout, strategy="ddp" if self.processes > 1 else "auto"
        )
        cluster = getattr(self._fabric.strategy, "cluster_environment", None)
        unlaunched = isinstance(cluster, LightningEnvironment) and "MASTER_ADDR" not in os.environ
        if nodes > 1 and unlaunched:  # it would wait half an hour for the others
            raise ValueError(
                f"--nodes is {nodes}, but nothing started the others; use torchrun or a scheduler"
            )
        self._fabric.launch()
        self.device, self.rank = self._fabric.device, self._fabric.global_rank
        self.precision: str = settings.precision
        if self.precision == "auto":
            self.precision = "bf16" if _has_bfloat16(self.device) else "fp32"

    def by_writer(self, action: Callable[[], _Result]) -> _Result:
        """Act in the first process alone. All get its result, or its error."""
        if self.processes == 1:
            return action()
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = action()
            except (ValueError, OSError) as error:
                outcome = error
        outcome = self._fabric.broadcast(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def gather(self, part: _Result) -> list[_Result]:
        """Every process's `part`, by rank."""
        if self.processes == 1:
            return [part]
        parts: list[Any] = [None] * self.processes
        distributed.all_gather_object(parts, part)
        return parts

    def share_buffers(self, module: nn.Module) -> None:
        """Give every process the first one's running statistics, which are those that are saved."""
        if self.processes > 1:
            for buffer in module.buffers():
                distributed.broadcast(buffer, 0)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "fp32")

    def progress(self, transient: bool = False) -> Progress:
        console = Console(stderr=True)
        return Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            transient=transient,
            refresh_per_second=2,
            disable=self.rank > 0 or (transient and not console.is_terminal),
        )

    def evaluate(
        self,
        module: nn.Module,
        dataset: Any,
        score: Callable[[Any], Iterable[_Result]],
        batch_size: int,
        collate: Collate | None,
        advance: Callable[[], object] = lambda: None,
    ) -> list[_Result]:
        """What `score` gives for each batch, joined in order. Batches are dealt out whole."""
        draws = [(index, (index,)) for index in range(len(dataset))]
        batches = [draws[start : start + batch_size] for start in range(0, len(draws), batch_size)]
        modes = {part: part.training for part in module.modules()}
        module.to(self.device).eval()
        mine = []
        with seeded(), torch.no_grad():
            share = batches[self.rank :: self.processes]
            for batch in loader(dataset, share, collate, self.workers):
                cases = list(score(move_data_to_device(batch, self.device)))
                mine.append(move_data_to_device(cases, "cpu"))
                advance()
        for part, training in modes.items():
            part.training = training
        parts = self.gather(mine)
        places = (divmod(number, self.processes) for number in range(len(batches)))
        return [case for turn, rank in places for case in parts[rank][turn]]


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch_compat.cpu_has_bfloat16()
