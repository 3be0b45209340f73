"""`hpkern demo`: the segmentation recipe's quick preset, one picture, and the pool's speed."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

from hpkern._files import PLOT_SUFFIXES, Outputs, check_suffix
from hpkern.bench import pool, report
from hpkern.data.mni152 import CREDIT
from hpkern.recipes.runner.folder import check_free
from hpkern.recipes.segmentation.report import pictures
from hpkern.recipes.segmentation.settings import Settings
from hpkern.recipes.segmentation.train import train

TIMED = pool.Problem((1, 32, 80, 96, 112))
# The recipe's default network. With the preset's batch norm, rounding alone moves Dice by 0.05.
_NETWORK: dict[str, Any] = {"norm": "group", "width": 16, "learning_rate": 2e-3}


def run(picture: Path, steps: int, overwrite: bool) -> None:
    check_suffix(picture, PLOT_SUFFIXES)
    outputs = Outputs([picture], overwrite=overwrite)
    settings = Settings.combine(
        "quick", steps=steps, compare_stock=True, accelerator="cpu", **_NETWORK
    )
    folder = _free_folder(picture, settings)
    print("Training a U-Net as it is, after accelerate, and after swap_pooling too")
    figure = pictures(train(settings, folder), folder)
    figure.supxlabel(CREDIT, fontsize="x-small")
    outputs.write(picture, lambda draft: figure.savefig(draft, bbox_inches="tight"))
    print(f"Picture: {picture}\n")
    report.run(pool.comparisons(TIMED, "exact", reference=False), "cpu")


def _free_folder(picture: Path, settings: Settings) -> Path:
    """A run folder beside the picture. Earlier runs are kept, and an unfinished one resumes."""
    for number in itertools.count(1):
        folder = picture.with_name(f"{picture.stem}-run{number}")
        with contextlib.suppress(FileExistsError, NotADirectoryError, ValueError):
            check_free(folder, settings)
            break
    return folder
