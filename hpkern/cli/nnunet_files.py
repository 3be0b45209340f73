"""The files of `hpkern nnunet predict`: which it reads and writes, and in what order."""

import json
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import typer
from torch import Tensor

from hpkern._files import Outputs
from hpkern.cli import batch
from hpkern.integrations.nnunet.model import Model, Properties
from hpkern.integrations.nnunet.scans import Scan, find_scans


class Job(NamedTuple):
    """A scan, its labels from a cascade's earlier stage, and its results by their file endings."""

    scan: Scan
    previous_labels: Path | None
    results: dict[str, Path]


def choose_folds(folder: Path, checkpoint: str, wanted: Sequence[str] | None) -> list[str]:
    """By default the numbered folds, as in nnU-Net, or else the one that was trained on all."""
    for name in "plans.json", "dataset.json":
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"{folder} has no {name}; expected a folder that holds it beside fold_0, such as "
                "nnUNet_results/Dataset004_Hippocampus/nnUNetTrainer__nnUNetPlans__3d_fullres"
            )
    found = [path.name.removeprefix("fold_") for path in sorted(folder.glob("fold_*/"))]
    trained = [fold for fold in found if (folder / f"fold_{fold}" / checkpoint).is_file()]
    folds = wanted or [fold for fold in trained if fold.isdecimal()] or ["all"]
    if not trained:
        raise FileNotFoundError(f"no fold in {folder} has a {checkpoint}")
    if missing := [fold for fold in folds if fold not in trained]:
        raise FileNotFoundError(f"{folder / f'fold_{missing[0]}'} has no {checkpoint}")
    for fold in found:
        if not wanted and fold not in trained:
            batch.list_skipped(folder / f"fold_{fold}", f"it has no {checkpoint}")
    return list(dict.fromkeys(folds))


def plan_jobs(
    model: Model, named: Sequence[Path], out: Path, probabilities: bool, previous_stage: Path | None
) -> list[Job]:
    if model.previous_stage and not previous_stage:
        raise ValueError(f"this cascade needs {model.previous_stage}'s labels as --previous-stage")
    if previous_stage and not model.previous_stage:
        raise ValueError("this model is no cascade; leave out --previous-stage")
    scans = find_scans(named, model.input_endings, model.channels)
    used = [path for scan in scans for path in model.files_of(scan)]
    batch.list_unused(named, used, "it is not a scan directly in the folder")

    # Results are named as if each scan were one file, without a channel's number.
    as_files = [scan.files[0].with_name(f"{scan.name}.scan") for scan in scans]
    stems = batch.flat_targets(as_files, out, "")
    if len(stems) < len(scans):
        [(twice, _)] = Counter(path.resolve() for path in as_files).most_common(1)
        raise ValueError(f"two scans in {twice.parent} are called {twice.stem}; rename one")
    jobs = []
    for scan, stem in zip(scans, stems.values(), strict=True):
        labels = previous_stage / f"{stem.name}{model.ending}" if previous_stage else None
        if labels and not labels.is_file():
            raise FileNotFoundError(f"{labels} does not exist; predict the earlier stage first")
        results = {each: out / f"{stem.name}{each}" for each in model.result_endings(probabilities)}
        jobs.append(Job(scan, labels, results))
    return jobs


def open_outputs(
    model: Model, jobs: Sequence[Job], out: Path, share: batch.Batch
) -> tuple[list[Job], Outputs]:
    """This process's jobs. The first one writes the model's descriptions, unless they are there."""
    descriptions = {
        out / name: text
        for name, text in model.descriptions().items()
        if share.rank == 0 and not _holds_json(out / name, text)
    }
    results = {index: [*job.results.values()] for index, job in enumerate(jobs)}
    inputs = [path for job in jobs for path in model.files_of(job.scan)]
    inputs += [job.previous_labels for job in jobs if job.previous_labels]
    chosen, outputs = share.plan(results, inputs, descriptions)
    for path in descriptions:
        outputs.write(path, lambda draft: draft.write_text(descriptions[out / draft.name]))
    return [jobs[index] for index in chosen], outputs


def label_scans(model: Model, jobs: Sequence[Job], outputs: Outputs, workers: int) -> int:
    """Return how many were written. A bad scan is skipped, but a failed write raises.

    Threads read the next scans and write the last ones. The network stays on this thread, where
    Ctrl-C can stop it.
    """

    def export(job: Job, logits: Tensor, properties: Properties) -> None:
        outputs.write_together(model.export(logits, properties, job.results))
        typer.echo(f"Wrote {typer.format_filename(job.results[model.ending])}")

    reads: deque[Future[tuple[Tensor, Properties]]] = deque()
    writes: deque[Future[None]] = deque()
    written = 0
    with ThreadPoolExecutor(workers) as threads:
        for index, job in enumerate(jobs):
            for later in jobs[index + len(reads) : index + workers]:
                reads.append(threads.submit(model.preprocess, later.scan, later.previous_labels))
            try:
                image, properties = reads.popleft().result()
                writes.append(threads.submit(export, job, model.predict(image), properties))
                written += 1
            except (ValueError, RuntimeError, FloatingPointError, MemoryError) as error:
                batch.list_skipped(job.scan.files[0], error)
            if len(writes) >= workers:
                writes.popleft().result()
        for each in writes:
            each.result()
    return written


def _holds_json(path: Path, text: str) -> bool:
    """Compared as text, since plans may hold NaN, but whatever the spacing."""
    try:
        return json.dumps(json.loads(path.read_bytes())) == json.dumps(json.loads(text))
    except (OSError, ValueError):
        return False
