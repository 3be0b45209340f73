"""Dice under each `--align` mode of `hpkern register`, on neighbouring cases of a labelled set.

    python benchmarks/register_alignment.py RUN DATA [--network]

With --network the pairs are the run's test cases, and the network's result is scored too.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from hpkern.data.volumes import Grid, find_volumes, resample
from hpkern.data.volumes.itk_fields import apply_field
from hpkern.recipes.registration.predict import align_pair, mean_dice, register
from hpkern.recipes.registration.trained import load_registrar

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("data", type=Path)
parser.add_argument("--network", action="store_true")
options = parser.parse_args()

registrar, cases = load_registrar(options.run), find_volumes(options.data).cases
if options.network:
    splits = json.loads((options.run / "splits.json").read_text())
    tested = {each["case"] for each in splits["test"]}
    cases = [case for case in cases if case.name in tested]
scores = defaultdict(list)
for place, case in enumerate(cases):
    partner = next((each for each in cases[place:] if each.subject != case.subject), None)
    if partner is None:
        break
    (moving, labels), (fixed, truth) = partner.read(), case.read()
    for mode in ("headers", "centres", "affine"):
        alignment = align_pair(registrar.placement, moving, fixed, mode)
        placed = resample(labels, Grid(fixed.grid.shape, alignment.matrix @ fixed.affine))
        scores[f"{mode}: Dice"].append(mean_dice(placed, truth, labels))
        if options.network:
            field, _ = register(registrar, moving, fixed, alignment.matrix)
            warped = apply_field(field, labels)
            scores[f"{mode}, then the network: Dice"].append(mean_dice(warped, truth, labels))
    scores["affine: agreement"].append(alignment.agreement)
    scores["affine: overlap"].append(alignment.overlap)
for name, values in scores.items():
    spread = f"{min(values):.2f} to {max(values):.2f}"
    print(f"{name}: {np.mean(values):.3f} ({spread}), {len(values)} pairs")
