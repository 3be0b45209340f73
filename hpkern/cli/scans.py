"""Working through scans with a segmentation run, for `hpkern segment` and `hpkern explain`."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from hpkern._files import Outputs, check_suffix
from hpkern.cli import batch
from hpkern.cli.shared_table import SharedTable
from hpkern.data.folders import first_few
from hpkern.data.volumes import Volume, label_ids_in, read_labels, write_volume
from hpkern.data.volumes.case import Case, files_read_for
from hpkern.data.volumes.formats import WRITTEN_SUFFIXES, result_suffix, stem_of, suffix_of
from hpkern.data.volumes.scans import find_scans, with_labels
from hpkern.recipes.segmentation.predict import TrainedUNet

_SCORE_COLUMNS = ("case", "label", "dice", "hd95_mm")


def segment_scans(
    network: TrainedUNet,
    named: Sequence[Path],
    out: Path,
    labels: Path | None,
    force: bool,
    job: batch.Batch,
) -> None:
    targets = _targets(network, named, out, result_suffix, labels)
    is_scored = any(case.labels for case in targets)
    scores = out.with_name(f"{stem_of(out)}_scores.csv") if suffix_of(out) else out / "scores.csv"
    test_scores = network.run / "scores.csv"  # the run's own, should it be given as --out
    cases, outputs = _plan(job, targets, [*named, test_scores], [scores] if is_scored else [])
    names = [stem_of(target) for target in targets.values()]
    table = SharedTable(scores, _SCORE_COLUMNS, names, job) if is_scored else None
    # A resumed command scores the earlier label maps too, so that its table is whole.
    done = {case for case in job.share(targets) if case.labels} - set(cases)
    rows: list[tuple[str, str, float, float]] = []

    def segment(case: Case) -> str:
        target = targets[case]
        if case in done:
            found, said = read_labels(target), [f"Kept {target}."]
            truth = case.read_labels(found.grid)
        else:
            image = network.read(case, force)
            truth = case.read_labels(image.grid)
            found, said = network(image), [f"Wrote {target}, labelled by {network.name}."]
            outputs.write(target, functools.partial(write_volume, volume=found))
        if not found.values.any():
            said.append("It is empty: no voxel got a label.")
        if truth:
            by_label = network.segmenter.score(found, truth)
            own = zip(network.label_names, by_label["dice"], by_label["hd95"], strict=True)
            rows.extend((stem_of(target), *each) for each in own)
            said += _describe_scores(network, truth, by_label["dice"])
        return " ".join(said)

    wanted = done.union(cases)
    cases = [case for case in targets if case in wanted]
    failures = _work_through(cases, segment)
    if table and rows:
        table.add(rows)
        typer.echo(f"Wrote {typer.format_filename(scores)}, with each label's Dice and HD95.")
    if failures:
        raise ValueError(f"{failures} of {len(cases)} scans were skipped")


def explain_scans(
    network: TrainedUNet,
    named: Sequence[Path],
    out: Path,
    label: str | None,
    force: bool,
    job: batch.Batch,
) -> None:
    from hpkern.recipes.segmentation.maps import class_named, evidence_map

    wanted = None if label is None else class_named(network, label)
    targets = _targets(network, named, out, lambda _: ".nii.gz")
    cases, outputs = _plan(job, targets, named)

    def explain(case: Case) -> str:
        target = targets[case]
        evidence = evidence_map(network, network.read(case, force), wanted)
        outputs.write(target, functools.partial(write_volume, volume=evidence))
        blank = "" if evidence.values.any() else " It is blank: the network finds nothing to label."
        return f"Wrote {target}, the evidence of {network.name}.{blank}"

    if failures := _work_through(cases, explain):
        raise ValueError(f"{failures} of {len(cases)} scans were skipped")


def _targets(
    network: TrainedUNet,
    named: Sequence[Path],
    out: Path,
    suffix: Callable[[Path], str],
    labels: Path | None = None,
) -> dict[Case, Path]:
    """Each scan with the file for its result. Other files in the named folders are listed."""
    cases = find_scans(named, network.channel_names, out)
    # A name with a dot in it is more often a mistyped file than a new folder.
    is_file = bool(suffix_of(out) or (out.suffix and len(cases) == 1)) and not out.is_dir()
    if is_file:
        check_suffix(out, WRITTEN_SUFFIXES)
        are_channels = [case.image for case in cases] == list(named)
        if are_channels and len(cases) == len(network.channel_names) > 1:
            cases = [replace(cases[0], more_channels=tuple(case.image for case in cases[1:]))]
        if len(cases) > 1:
            raise ValueError(f"{len(cases)} scans need a folder as --out, got the file {out}")
    if labels:
        cases = with_labels(cases, labels)
    names = {case.image: case.name for case in cases}
    by_image = batch.flat_targets(names, out, suffix, stem=names.__getitem__)
    cases = [case for case in cases if case.image in by_image]  # one spelling of each path
    targets = {case: out if is_file else by_image[case.image] for case in cases}
    batch.list_unused(named, [*files_read_for(cases), *targets.values()], "it is not a scan")
    return targets


def _plan(
    job: batch.Batch, targets: dict[Case, Path], named: Sequence[Path], shared: Sequence[Path] = ()
) -> tuple[list[Case], Outputs]:
    inputs = [*files_read_for(targets), *filter(Path.is_file, named)]
    return job.plan({case: [target] for case, target in targets.items()}, inputs, shared=shared)


def _work_through(cases: Sequence[Case], work: Callable[[Case], str]) -> int:
    """Print what `work` says of each scan, and return how many failed. A lone one raises."""
    failures = 0
    for case in cases:
        try:
            typer.echo(typer.format_filename(work(case)))
        except ValueError as error:
            if len(cases) == 1:
                raise
            batch.list_skipped(case.image, error)
            failures += 1
    return failures


def _describe_scores(network: TrainedUNet, truth: Volume, dice: list[float]) -> list[str]:
    said = [] if all(map(math.isnan, dice)) else [f"Mean Dice: {np.nanmean(dice):.3f}."]
    known = {*network.segmenter.label_ids, network.segmenter.ignore_label}
    if unknown := [label for label in label_ids_in(truth) if label not in known]:
        said.append(f"Labels that the run does not know, and so not scored: {first_few(unknown)}.")
    return said
