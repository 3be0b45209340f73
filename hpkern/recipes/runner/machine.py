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

from hpkern.recipes.runner import precision
from hpkern.recipes.runner.batches import Items, Sample, loader
from hpkern.recipes.runner.seeds import seeded
from hpkern.recipes.settings import RecipeSettings

_Result = TypeVar("_Result")


class Machine:
    def __init__(self, settings: RecipeSettings) -> None:
        """Start the other processes, unless torchrun or a scheduler has."""
        for name in ("lightning.pytorch", "lightning.fabric"):  # Fabric logs through both
            logging.getLogger(name).setLevel(logging.WARNING)
        has_gpu = torch.cuda.is_available()
        if settings.accelerator == "cuda" and not has_gpu:
            raise ValueError("--accelerator is cuda, but PyTorch finds no GPU")
        devices, nodes = _devices_and_nodes(settings)
        on_gpu = has_gpu and settings.accelerator != "cpu"
        if on_gpu and devices > (gpus := torch.cuda.device_count()):
            raise ValueError(f"the run asks for {devices} devices, but PyTorch finds {gpus} GPUs")
        self.processes, self.local_processes = devices * nodes, devices
        self.workers = settings.workers
        self._fabric = lightning.Fabric(
            accelerator="cuda" if on_gpu else "cpu",
            devices=devices,
            num_nodes=nodes,
            strategy="ddp_find_unused_parameters_true" if self.processes > 1 else "auto",
            # Lightning takes any SLURM job to have started the processes, also one of one task.
            plugins=LightningEnvironment() if _slurm_tasks() == 1 else None,
        )
        cluster = getattr(self._fabric.strategy, "cluster_environment", None)
        no_launcher = isinstance(cluster, LightningEnvironment) and "MASTER_ADDR" not in os.environ
        if nodes > 1 and no_launcher:  # it would wait half an hour for the others
            raise ValueError(
                f"--nodes is {nodes}, but nothing started the others; use torchrun or srun"
            )
        self._fabric.launch()
        self.device, self.rank = self._fabric.device, self._fabric.global_rank
        self.precision: str = settings.precision
        if self.precision == "auto":
            self.precision = "bf16" if precision.has_bfloat16(self.device) else "fp32"

    def rank_zero(self, action: Callable[[], _Result]) -> _Result:
        """Run `action` in the first process only. Every process gets its result, or its error."""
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
        """Every process's `part`, in the order of their ranks."""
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

    def parallel(self, module: nn.Module) -> nn.Module:
        """The module, wrapped so that its gradients are averaged over the processes."""
        return self._fabric.setup_module(module) if self.processes > 1 else module

    def to_device(self, data: _Result) -> _Result:
        """Move the tensors in any nest of tuples, lists and dicts."""
        return move_data_to_device(data, self.device)

    def autocast(self) -> contextlib.AbstractContextManager[None]:
        return precision.autocast(self.precision, self.device)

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
        dataset: Items,
        score: Callable[[Any], Iterable[_Result]],
        batch_size: int,
        advance: Callable[[], object] = lambda: None,
    ) -> list[_Result]:
        """What `score` gives for each batch, joined in order. The processes take turns by batch."""
        samples = [Sample(index, (index,)) for index in range(len(dataset))]
        batches = [samples[i : i + batch_size] for i in range(0, len(samples), batch_size)]
        modes = {part: part.training for part in module.modules()}
        module.to(self.device).eval()
        own = []
        with seeded(), torch.no_grad():
            for batch in loader(dataset, batches[self.rank :: self.processes], self.workers):
                own.append(move_data_to_device(list(score(self.to_device(batch))), "cpu"))
                advance()
        for part, training in modes.items():
            part.training = training
        by_rank = self.gather(own)
        turns = (divmod(number, self.processes) for number in range(len(batches)))
        return [case for turn, rank in turns for case in by_rank[rank][turn]]


def _devices_and_nodes(settings: RecipeSettings) -> tuple[int, int]:
    if distributed.is_torchelastic_launched():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return devices, int(os.environ["WORLD_SIZE"]) // devices
    processes, tasks = settings.devices * settings.nodes, _slurm_tasks()
    if processes > 1 and tasks not in (None, 1, processes):
        raise ValueError(
            f"--devices {settings.devices} on {settings.nodes} node(s) needs {processes} tasks, "
            f"but srun started {tasks}; pass it --ntasks-per-node {settings.devices}"
        )
    return settings.devices, settings.nodes


def _slurm_tasks() -> int | None:
    """How many copies of this command SLURM started, or None if it did not start this one.

    Without srun, a job script runs once, however many tasks the job has reserved.
    """
    if "SLURM_NTASKS" not in os.environ or distributed.is_torchelastic_launched():
        return None
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
