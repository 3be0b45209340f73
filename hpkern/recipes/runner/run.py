"""A run: trainings and tests that each happen once, however often the run is killed."""

import contextlib
import dataclasses
import math
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import filelock
from torch import nn

from hpkern import _files
from hpkern.data.contents import Contents
from hpkern.data.folders import first_few
from hpkern.data.tensor_files import load_tensors, load_weights
from hpkern.recipes.reporting import page, problems, trainings
from hpkern.recipes.runner import folder
from hpkern.recipes.runner.batches import Items, Plan
from hpkern.recipes.runner.convergence import Problem
from hpkern.recipes.runner.history import TrainingRecord
from hpkern.recipes.runner.machine import Machine
from hpkern.recipes.runner.task import Task
from hpkern.recipes.runner.training import Training
from hpkern.recipes.settings import RecipeSettings

_Result = TypeVar("_Result")
Sections = Callable[[dict[str, Any], Path], list[page.Section]]


@contextlib.contextmanager
def open_run(
    settings: RecipeSettings,
    out: Path,
    splits: object,
    contents: Contents | None = None,
    skipped: Sequence[Path] = (),
    notes: Sequence[str] = (),
) -> Iterator["Run"]:
    """Start a run in `out`, or resume the unfinished one there if settings and data match.

    Args:
        splits: JSON data that says which cases are in which part.
        contents: A digest of each data file.
        skipped: The files in the data's folder that the run does not use.
        notes: What to tell the user about how the data were read.
    """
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
        _list_skipped(out, skipped)
        for note in notes:
            print(note, file=sys.stderr)

    try:
        machine.rank_zero(claim)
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
        """A folder for caches, which is removed when the command ends."""
        self.problems: dict[str, Problem | None] = {}
        """For each training by name, what is wrong with it. The report marks what rests on it."""
        self._records: dict[str, TrainingRecord] = {}

    def fit(self, name: str, task: Task, plan: Plan) -> TrainingRecord:
        """Give `task.network` its trained weights. Raises FloatingPointError if it diverges."""
        directory = self.folder / name
        if self.machine.rank_zero((directory / folder.METRICS).exists):
            load_weights(task.network, directory / folder.MODEL)
        else:
            steps = min(plan.steps, self.settings.max_steps or plan.steps)
            plan = dataclasses.replace(plan, steps=steps)
            training = Training(name, task, plan, self.machine, directory)
            self.problems[name] = "blew up"  # stays if the training raises
            training.run(self.settings.checkpoint_seconds)
        return self.load_record(name)

    def load_record(self, name: str) -> TrainingRecord:
        """The record of a finished training, which the report then shows. Loads no weights."""

        def load() -> TrainingRecord:
            (self.folder / name / folder.CHECKPOINT).unlink(missing_ok=True)  # no longer needed
            return folder.read_json(self.folder / name / folder.METRICS, TrainingRecord)

        self._records[name] = self.machine.rank_zero(load)
        self.problems[name] = self._records[name].get("problem")
        return self._records[name]

    def discard(self, name: str) -> None:
        """Delete a training that lost a comparison, and leave it out of the report."""
        self._records.pop(name, None)
        self.problems.pop(name, None)
        self.machine.rank_zero(lambda: shutil.rmtree(self.folder / name, ignore_errors=True))

    def evaluate(
        self,
        module: nn.Module,
        dataset: Items,
        score: Callable[[Any], Iterable[_Result]],
        batch_size: int = 1,
    ) -> list[_Result]:
        """The items that `score` returns for each batch: every case once, in order, on the CPU.

        `module` is moved to the device and is in evaluation mode meanwhile; gradients are off.
        """
        total = math.ceil(len(dataset) / batch_size / self.machine.processes)
        with self.machine.progress(transient=True) as progress:
            bar = progress.add_task("evaluating", total=total)
            return self.machine.evaluate(
                module, dataset, score, batch_size, lambda: progress.advance(bar)
            )

    def cached(self, name: str, compute: Callable[[], _Result]) -> _Result:
        """Compute tensors and plain data, or load what an earlier attempt stored as NAME.pt."""
        path = self.folder / f"{name}.pt"
        if not self.machine.rank_zero(path.exists):
            result = compute()
            self.machine.rank_zero(lambda: folder.write_tensors(path, result))
        return load_tensors(path)

    def write(self, name: str, save: _files.Save) -> None:
        """Let `save` write a file of the run, which appears whole or not at all."""
        self.machine.rank_zero(lambda: _files.replace_file(self.folder / name, save))

    def write_tensors(self, name: str, data: object) -> None:
        self.machine.rank_zero(lambda: folder.write_tensors(self.folder / name, data))

    def finish(self, results: dict[str, Any], sections: Sections) -> dict[str, Any]:
        """Write the report and the results, and print the report's first section."""
        found = {name: problem for name, problem in self.problems.items() if problem}
        results = folder.as_plain_data({**results, "problems": found})
        settings = self.settings.model_dump(mode="json")

        def write_both() -> None:
            with page.plain_text():
                own = sections(results, self.folder)
                common = trainings.sections(self._records, settings)
                marked = [problems.marked(each, self.problems) for each in (*own, *common)]
                html = page.render(f"hpkern train {self.settings.recipe}", marked)
            _files.replace_file(
                self.folder / folder.REPORT, lambda draft: draft.write_text(html, "utf-8")
            )
            folder.write_json(self.folder / folder.RESULTS, results)
            page.show(marked[0])
            print(f"Report: {self.folder / folder.REPORT}")

        self.machine.rank_zero(write_both)
        return results


def _list_skipped(out: Path, skipped: Sequence[Path]) -> None:
    """The terminal gets the first few, and the run's folder all of them."""
    listing, run = out / folder.SKIPPED, out.resolve()  # the run may lie in the data's folder
    if skipped := [path for path in skipped if not path.is_relative_to(run)]:
        lines = b"".join(bytes(path) + b"\n" for path in skipped)
        _files.replace_file(listing, lambda draft: draft.write_bytes(lines))
        names = first_few([path.name for path in skipped])
        print(f"Skipped, as they belong to no case: {names}. See {listing}", file=sys.stderr)
