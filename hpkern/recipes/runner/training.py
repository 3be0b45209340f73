"""One training on Lightning's Trainer: curves, validation, the best weights and checkpoints."""

import math
import signal
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException
from rich.progress import Progress

from hpkern.recipes.runner import folder
from hpkern.recipes.runner.batches import Batches, Plan
from hpkern.recipes.runner.machine import Machine
from hpkern.recipes.runner.precision import precision_plugin
from hpkern.recipes.runner.seeds import reseed, seeded
from hpkern.recipes.runner.task import Task

_CURVE_POINTS = 100
_TIMED_STEPS = 1000
_STOPPED = "stopped; the same command resumes the run"


def train(
    name: str, task: Task, plan: Plan, machine: Machine, place: Path, every_seconds: float
) -> None:
    """Train from the checkpoint in `place`, if any. The best weights go there and in the task."""
    task.steps = plan.steps
    batches = Batches(plan, machine.rank, machine.processes, machine.workers)
    checkpoint = place / folder.CHECKPOINT
    saver = _Saver(checkpoint, every_seconds, machine)
    resumed = checkpoint if machine.by_writer(checkpoint.exists) else None
    with machine.progress() as progress, seeded(plan.seed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # advice on its other features
        warnings.filterwarnings("ignore", "Grad strides do not match")  # of 1×1×1 kernels in DDP
        watcher = _Watcher(name, task, batches, machine, progress)
        trainer = lightning.Trainer(
            **machine.layout,
            strategy="ddp_find_unused_parameters_true" if machine.processes > 1 else "auto",
            max_epochs=1,
            use_distributed_sampler=False,
            default_root_dir=place,  # under SLURM it resumes from any hpc_ckpt file there
            callbacks=[watcher, saver],
            plugins=[_WholeCheckpoints(), precision_plugin(machine.precision, machine.device)],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        try:
            trainer.fit(task, batches, ckpt_path=resumed)
        except SIGTERMException:  # which would exit with status 0
            raise InterruptedError(_STOPPED) from None
    task.zero_grad()
    record = watcher.finish()
    machine.by_writer(lambda: _keep(place, task, record))
    if any(machine.gather(saver.stopping)):  # the signal came in the last step
        raise InterruptedError(_STOPPED)


def _keep(place: Path, task: Task, record: dict[str, Any]) -> None:
    folder.save_tensors(place / folder.MODEL, folder.copy_of_weights(task.network))
    folder.write_json(place / folder.METRICS, record)


class _Watcher(lightning.Callback):
    """Its state travels in the checkpoint, so the best weights can never be out of step."""

    def __init__(
        self, name: str, task: Task, batches: Batches, machine: Machine, progress: Progress
    ) -> None:
        self.name, self.task, self.batches, self.plan = name, task, batches, batches.plan
        self.machine, self.progress = machine, progress
        self.bar = progress.add_task(name, total=self.plan.steps)
        self.state: dict[str, Any] = {
            "history": [],
            "validation": [],
            "best_step": self.plan.steps,
            "best_error": None,
            "best_weights": None,
            "seconds": [],
        }

    def state_dict(self) -> dict[str, Any]:
        return {**self.state, "recorded": dict(self.task.recorded)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = dict(state_dict)
        for name, values in self.state.pop("recorded").items():
            self.task.recorded[name] = [value.to(self.machine.device) for value in values]

    def on_train_batch_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        reseed(self.plan.seed, 0, trainer.global_step, self.machine.rank)
        self.begin = time.perf_counter()

    def on_train_batch_end(
        self, trainer: lightning.Trainer, _: Any, outputs: Any, *__: Any
    ) -> None:
        step, plan = self.batches.step, self.plan
        self.task.record(loss=outputs["loss"])
        if step <= _TIMED_STEPS:
            outputs["loss"].cpu()  # waits for a GPU
            loading = self.batches.loading_seconds
            self.state["seconds"].append((time.perf_counter() - self.begin + loading, loading))
        last = step == plan.steps
        if last or step % math.ceil(plan.steps / _CURVE_POINTS) == 0:
            self._extend_curves(step)
        every = plan.validate_every or math.ceil(plan.steps / 10)
        if plan.validation is not None and (last or step % every == 0):
            self._validate(step)
        self.progress.update(self.bar, completed=step)

    def _extend_curves(self, step: int) -> None:
        recorded = self.task.recorded
        mine = {
            name: torch.stack(values).float().mean().item() for name, values in recorded.items()
        }
        recorded.clear()
        point = _means(self.machine.gather(mine))
        self.state["history"].append({"step": step, **point})
        self.progress.update(self.bar, description=f"{self.name}  loss {point['loss']:.4g}")
        # With fp16 the scaler skips a step that overflowed, and the weights stay finite.
        if not math.isfinite(point["loss"]) and not self._weights_are_finite():
            self._raise_diverged(step)

    def _validate(self, step: int) -> None:
        task, plan = self.task, self.plan
        self.machine.share_buffers(task)
        batch_size = plan.validation_batch_size or plan.batch_size
        with self.machine.autocast():
            cases = self.machine.evaluate(
                task, plan.validation, task.validation_cases, batch_size, plan.collate
            )
        if not cases:
            raise ValueError(f"{self.name} has no validation case to pick its checkpoint by")
        scores = _means(cases)
        self.state["validation"].append({"step": step, **scores})
        best = self.state["best_error"]
        if scores["error"] < (math.inf if best is None else best):
            weights = folder.copy_of_weights(task.network)
            self.state.update(best_step=step, best_error=scores["error"], best_weights=weights)

    def _weights_are_finite(self) -> bool:
        return all(weight.isfinite().all() for weight in self.task.parameters())

    def _raise_diverged(self, step: int) -> None:
        raise FloatingPointError(
            f"{self.name} diverged by step {step}: its results are not finite. "
            "Lower the learning rate, in a new run folder"
        )

    def on_train_end(self, *_: Any) -> None:
        self.machine.share_buffers(self.task)

    def finish(self) -> dict[str, Any]:
        record = dict(self.state)
        if (weights := record.pop("best_weights")) is not None:
            self.task.network.load_state_dict(weights)
        none_chosen = weights is None and self.plan.validation is not None
        if none_chosen or not self._weights_are_finite():
            self._raise_diverged(self.plan.steps)
        whole, loading = np.array(record.pop("seconds")).T
        warm = slice(len(whole) > 1, None)
        return {
            "steps": self.plan.steps,
            "seconds_per_step": float(np.median(whole[warm])),
            "loading_share": float(loading[warm].sum() / whole[warm].sum()),
            **record,
        }


def _means(rows: list[dict[str, Any]]) -> dict[str, float]:
    return {name: sum(float(row[name]) for row in rows) / len(rows) for name in rows[0]}


class _Saver(lightning.Callback):
    def __init__(self, path: Path, every_seconds: float, machine: Machine) -> None:
        self.path, self.every_seconds, self.machine = path, every_seconds, machine
        self.saved, self.stopping = time.monotonic(), False

    def on_train_start(self, *_: Any) -> None:
        # Lightning's handler broadcasts wherever it interrupts, which puts the processes out of
        # step. The Trainer restores the caller's handler when it ends.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._note_signal)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.is_last_batch:
            return
        due = time.monotonic() - self.saved >= self.every_seconds
        due, stopping = map(any, zip(*self.machine.gather((due, self.stopping)), strict=True))
        if due or stopping:
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved = time.monotonic()
        if stopping:
            raise SIGTERMException

    def _note_signal(self, *_: Any) -> None:
        self.stopping = True


class _WholeCheckpoints(TorchCheckpointIO):
    """Lightning's own drafts are on another file system, so a kill can cut their move short."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        folder.save_tensors(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> Any:
        return folder.load_tensors(Path(path))
