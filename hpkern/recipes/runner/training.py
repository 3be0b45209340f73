"""One training: the loop, validation, checkpoints, and stopping on SIGTERM."""

import contextlib
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpkern.data.tensor_files import load_tensors
from hpkern.recipes.runner import folder
from hpkern.recipes.runner.batches import Plan, training_batches
from hpkern.recipes.runner.convergence import diagnose
from hpkern.recipes.runner.history import History, copy_of_weights
from hpkern.recipes.runner.machine import Machine
from hpkern.recipes.runner.seeds import reseed, seeded
from hpkern.recipes.runner.task import Task

_CURVE_POINTS = 100
_TIMED_STEPS = 1000
_STOPPED = "stopped; the same command resumes the run"


class Training:
    """Trains a task by a plan, from the checkpoint in `directory` if there is one."""

    def __init__(
        self, name: str, task: Task, plan: Plan, machine: Machine, directory: Path
    ) -> None:
        self.name, self.task, self.plan, self.machine = name, task, plan, machine
        self.directory, self.checkpoint = directory, directory / folder.CHECKPOINT
        task.step, task.steps = 0, plan.steps
        self.optimizer = task.to(machine.device).optimizer()
        self.base_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.scaler = torch.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
        self.history = History(plan.steps)
        if machine.rank_zero(self.checkpoint.exists):
            self._resume()

    def run(self, checkpoint_seconds: float) -> None:
        """Train to the end, and leave the best weights in the task and in the directory."""
        task, machine, saved_at = self.task, self.machine, time.monotonic()
        with seeded(self.plan.seed), _noting_sigterm() as terminated:
            for _ in self._steps():
                is_due = time.monotonic() - saved_at >= checkpoint_seconds
                # All processes must agree, and a signal may have reached only one of them.
                is_due, stop = map(any, zip(*machine.gather((is_due, terminated())), strict=True))
                if task.step < task.steps and (is_due or stop):
                    machine.rank_zero(self._save_checkpoint)
                    saved_at = time.monotonic()
                    if stop:
                        raise InterruptedError(_STOPPED)
            self._finish()
            if any(machine.gather(terminated())):  # the signal came in the last step
                raise InterruptedError(_STOPPED)

    def _steps(self) -> Iterator[None]:
        """Take the remaining steps, and yield after each."""
        task, plan, machine = self.task, self.plan, self.machine
        batches = training_batches(
            plan, task.step, machine.rank, machine.processes, machine.workers
        )
        model = machine.parallel(task)
        curve_every = math.ceil(plan.steps / _CURVE_POINTS)
        validate_every = plan.validate_every or math.ceil(plan.steps / 10)
        if plan.patience:  # a training that stops early needs a curve too
            curve_every = min(curve_every, validate_every)
        with machine.progress() as progress:
            bar = progress.add_task(self.name, total=plan.steps, completed=task.step)
            begin = time.perf_counter()
            for batch in batches:
                loading = time.perf_counter() - begin
                loss = self._optimize(model, batch)
                if task.step <= _TIMED_STEPS:
                    loss.cpu()  # waits for a GPU, which would otherwise still be working
                    self.history.seconds.append((time.perf_counter() - begin, loading))
                is_last = task.step == plan.steps
                if is_last or task.step % curve_every == 0:
                    progress.update(bar, description=f"{self.name}  loss {self._log_means():.4g}")
                if plan.validation is not None and (is_last or task.step % validate_every == 0):
                    self._validate()
                    if plan.patience and self.history.validations_since_best() >= plan.patience:
                        task.steps = task.step
                progress.update(bar, advance=1, total=task.steps)
                yield
                if task.step == task.steps:
                    return
                begin = time.perf_counter()

    def _optimize(self, model: Callable[[Any], Tensor], batch: Any) -> Tensor:
        task = self.task
        reseed(self.plan.seed, 0, task.step, self.machine.rank)
        for group, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            group["lr"] = rate * task.lr_factor(task.step)
        with self.machine.autocast():
            loss = model(self.machine.to_device(batch))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Grad strides do not match")  # DDP, on 1×1×1 kernels
            self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        task.step += 1
        task.log(loss=loss)
        task.after_step()
        return loss.detach()

    def _log_means(self) -> float:
        """Add a point to the curves, and return the mean loss since the last one."""
        logged = self.task.logged
        own = {name: torch.stack(values).float().mean().item() for name, values in logged.items()}
        logged.clear()
        point = _means(self.machine.gather(own))
        self.history.history.append({"step": self.task.step, **point})
        # With fp16 the scaler skips a step that overflowed, and the weights stay finite.
        if not math.isfinite(point["loss"]) and not self._weights_are_finite():
            raise self._diverged()
        return point["loss"]

    def _validate(self) -> None:
        task, plan, machine = self.task, self.plan, self.machine
        assert plan.validation is not None
        machine.share_buffers(task)
        batch_size = plan.validation_batch_size or plan.batch_size
        with machine.autocast():
            cases = machine.evaluate(task, plan.validation, task.validation_step, batch_size)
        if not cases:
            raise ValueError(f"{self.name} has no validation case to pick its checkpoint by")
        self.history.add_validation(task.step, _means(cases), task.network)

    def _finish(self) -> None:
        self.machine.share_buffers(self.task)
        network, best = self.task.cpu().network, self.history.best_weights
        if best is not None:
            network.load_state_dict(best)
        no_finite_validation = best is None and self.plan.validation is not None
        if no_finite_validation or not self._weights_are_finite():
            raise self._diverged()

        problem = diagnose(
            [point[self.task.judged_term] for point in self.history.history],
            [point["error"] for point in self.history.validation],
            self.task.chance_loss,
            self.task.chance_error,
            stopped_early=self.task.steps < self.plan.steps,
        )
        record = self.history.record(self.task.steps, problem)

        def write() -> None:
            folder.write_tensors(self.directory / folder.MODEL, copy_of_weights(network))
            folder.write_json(self.directory / folder.METRICS, record)

        self.machine.rank_zero(write)

    def _save_checkpoint(self) -> None:
        """The keys are those of Lightning's Trainer, which wrote the first released checkpoints."""
        state = {
            "global_step": self.task.step,
            "state_dict": self.task.state_dict(),
            "optimizer_states": [self.optimizer.state_dict()],
            "MixedPrecision": self.scaler.state_dict(),
            "callbacks": {"_Watcher": {**vars(self.history), "recorded": dict(self.task.logged)}},
        }
        folder.write_tensors(self.checkpoint, state)

    def _resume(self) -> None:
        remedy = "Delete it to start that training again"
        try:
            state = load_tensors(self.checkpoint)
        except ValueError as error:
            raise ValueError(f"{error}. {remedy}") from error
        try:
            self.task.step = state["global_step"]
            self.task.load_state_dict(state["state_dict"])
            self.optimizer.load_state_dict(state["optimizer_states"][0])
            if scaler_state := state.get("MixedPrecision") or state.get("_CpuMixedPrecision"):
                self.scaler.load_state_dict(scaler_state)
            history = state["callbacks"]["_Watcher"]
            self.task.logged.update(self.machine.to_device(history.pop("recorded")))
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{self.checkpoint} is not of this training. {remedy}") from error
        vars(self.history).update(history)
        _match_layouts(self.optimizer)

    def _weights_are_finite(self) -> bool:
        return all(weight.isfinite().all() for weight in self.task.parameters())

    def _diverged(self) -> FloatingPointError:
        return FloatingPointError(
            f"{self.name} diverged by step {self.task.step}: its results are not finite. "
            "Lower the learning rate, in a new run folder"
        )


def _match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """A fused optimiser ignores strides, and a checkpoint's weights may have been channels-last."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.dim() > 1 and value.shape == weight.shape:
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(float(row[name]) for row in rows) / len(rows) for name in rows[0]}


@contextlib.contextmanager
def _noting_sigterm() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether SIGTERM has come, which then does not end the process."""
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield received.is_set
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received.is_set
    finally:
        signal.signal(signal.SIGTERM, previous)
