"""A run: trainings and tests that each happen once, however often the run is killed."""

import contextlib
import dataclasses
import gc
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock
from torch import nn

from hpkern import _files
from hpkern.data.contents import Contents
from hpkern.recipes.reporting import page, trainings
from hpkern.recipes.runner import folder, training
from hpkern.recipes.runner.batches import Collate, Plan
from hpkern.recipes.runner.machine import Machine
from hpkern.recipes.runner.task import Task
from hpkern.recipes.settings import RecipeSettings

_Result = TypeVar("_Result")
Sections = Callable[[dict[str, Any], Path], list[page.Section]]


@contextlib.contextmanager
def open_run(
    settings: RecipeSettings, out: Path, splits: Any, contents: Contents | None = None
) -> Iterator["Run"]:
    """Start a run in `out`, or resume the unfinished one there if settings and data match."""
    machine = Machine(settings)
    lock = filelock.FileLock(out / folder.LOCK, blocking=False)

    def claim() -> None:
        folder.check_free(out, settings)  # before the lock leaves a file there
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise BlockingIOError(f"another command is working in {out}") from None
        folder.claim(out, settings, splits, contents or {})

    try:
        machine.by_writer(claim)
        yield Run(settings, out, machine)
    finally:
        if lock.is_locked:
            shutil.rmtree(out / folder.SCRATCH, ignore_errors=True)
        lock.release()


class Run:
    """Every process makes the same calls in the same order, and only the first writes."""

    def __init__(self, settings: RecipeSettings, out: Path, machine: Machine) -> None:
        self.settings, self.folder, self.machine = settings, out, machine
        self.device = machine.device
        self.scratch = out / folder.SCRATCH
        """For caches. It is removed when the command ends."""
        self._trainings: dict[str, dict[str, Any]] = {}

    def fit(self, name: str, task: Task, plan: Plan) -> dict[str, Any]:
        """Give `task.network` its trained weights, and return the training's record.

        The record has steps, best_step, best_error, history, validation, seconds_per_step (the
        median, with loading) and loading_share. Raises FloatingPointError if it diverges.
        """
        place = self.folder / name
        if not self.machine.by_writer((place / folder.METRICS).exists):
            if self._trainings:
                gc.collect()  # Lightning's reference cycles hold the earlier networks
            steps = min(plan.steps, self.settings.max_steps or plan.steps)
            plan = dataclasses.replace(plan, steps=steps)
            training.train(name, task, plan, self.machine, place, self.settings.checkpoint_seconds)
        else:
            task.network.load_state_dict(folder.load_tensors(place / folder.MODEL))
        return self.recall(name)

    def recall(self, name: str) -> dict[str, Any]:
        """The record of a finished training, which the report then shows. Loads no weights."""
        self._trainings[name] = self.machine.by_writer(lambda: _close(self.folder / name))
        return self._trainings[name]

    def discard(self, name: str) -> None:
        """Delete a training that lost a comparison, and leave it out of the report."""
        self._trainings.pop(name, None)
        self.machine.by_writer(lambda: shutil.rmtree(self.folder / name, ignore_errors=True))

    def evaluate(
        self,
        module: nn.Module,
        dataset: Any,
        score: Callable[[Any], Iterable[_Result]],
        batch_size: int = 1,
        collate: Collate | None = None,
    ) -> list[_Result]:
        """The items that `score` returns for each batch: every case once, in order, on the CPU.

        `module` is moved to the device and is in evaluation mode meanwhile; gradients are off.
        """
        total = math.ceil(len(dataset) / batch_size / self.machine.processes)
        with self.machine.progress(transient=True) as progress:
            bar = progress.add_task("evaluating", total=total)
            return self.machine.evaluate(
                module, dataset, score, batch_size, collate, lambda: progress.advance(bar)
            )

    def once(self, name: str, compute: Callable[[], _Result]) -> _Result:
        """Compute tensors and plain data, or load what an earlier attempt stored as NAME.pt."""
        path = self.folder / f"{name}.pt"
        if not self.machine.by_writer(path.exists):
            result = compute()
            self.machine.by_writer(lambda: folder.save_tensors(path, result))
        return folder.load_tensors(path)

    def write(self, name: str, save: Callable[[Path], object]) -> None:
        """Let `save` write a file of the run, which appears whole or not at all."""
        self.machine.by_writer(lambda: _files.replace_file(self.folder / name, save))

    def finish(self, results: dict[str, Any], sections: Sections) -> dict[str, Any]:
        """Write the report and the results, and print the report's first section."""
        results = folder.as_plain_data(results)
        settings = self.settings.model_dump(mode="json")

        def write_both() -> None:
            with page.plain_text():
                own = sections(results, self.folder)
                common = trainings.sections(self._trainings, settings)
                html = page.render(f"hpkern train {self.settings.recipe}", [*own, *common])
            _files.replace_file(
                self.folder / folder.REPORT, lambda draft: draft.write_text(html, "utf-8")
            )
            folder.write_json(self.folder / folder.RESULTS, results)
            page.show(own[0])
            print(f"Report: {self.folder / folder.REPORT}")

        self.machine.by_writer(write_both)
        return results


def _close(place: Path) -> dict[str, Any]:
    (place / folder.CHECKPOINT).unlink(missing_ok=True)
    return folder.read_json(place / folder.METRICS)
