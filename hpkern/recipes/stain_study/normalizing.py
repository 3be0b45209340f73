"""Fitting the study's normalisers on the training sites, and applying them once to every image."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpkern import stain
from hpkern.data.folders import first_few
from hpkern.recipes.runner import Plan, Run, Task, seeded
from hpkern.recipes.stain_study.patches import ImageStore
from hpkern.recipes.stain_study.settings import Settings
from hpkern.recipes.stain_study.sites import Sites
from hpkern.stain import restoration, tissue
from hpkern.stain.blocks import subsample
from hpkern.stain.levels import sums, to_levels
from hpkern.stain.staining import H_AND_E
from hpkern.stain.unet import UNet

_KINDS: dict[str, type[stain.Normalizer]] = {
    "grayscale": stain.Grayscale,
    "macenko": stain.Macenko,
    "reinhard": stain.Reinhard,
    "lut": stain.LUT,
}
_MEASURED_PIXELS = 128 * 128


class Restoring(Task):
    def training_step(self, batch: Tensor) -> Tensor:
        return restoration.loss(self.network, batch)

    def optimizer(self) -> torch.optim.Optimizer:
        return restoration.optimizer(self.network)

    def lr_factor(self, step: int) -> float:
        return restoration.rate_factor(step, self.steps)


class Normalizers:
    """The constructor fits all but the network, so a bad template is refused before any run."""

    def __init__(self, settings: Settings, sites: Sites) -> None:
        self.settings, self.sites = settings, sites
        self.names = list(dict.fromkeys(pair.normalizer for pair in settings.chosen_pairs))
        self.fitted: dict[str, stain.Normalizer] = {}
        self.fit_seconds = {"identity": 0.0}
        for name in self.names:
            template, begin = self._read(np.flatnonzero(sites.trains)), time.perf_counter()
            try:
                if name == "network":
                    with seeded(settings.seed):
                        self.network_patches = restoration.TemplatePatches(template)
                elif name in _KINDS:
                    self.fitted[name] = _KINDS[name]().fit(template)
                    self.fit_seconds[name] = time.perf_counter() - begin
            except ValueError as error:
                raise ValueError(f"cannot fit {name} on the training sites: {error}") from error

    def complete(self, run: Run) -> None:
        """Train the network, and save each normaliser as `hpkern stain normalize` loads it."""
        if "network" in self.names:
            settings = self.settings
            batch_size = restoration.BATCH_SIZE + -restoration.BATCH_SIZE % run.machine.processes
            with seeded(settings.seed):
                unet = UNet(settings.network_width)
            plan = Plan(self.network_patches, settings.network_steps, batch_size, settings.seed)
            training = run.fit("network", Restoring(unet), plan)
            self.fitted["network"] = stain.Network(steps=training["steps"]).adopt(unet.cpu())
            self.fit_seconds["network"] = training["steps"] * training["seconds_per_step"]
        for name, normalizer in self.fitted.items():
            run.write_tensors(f"normalizers/{name}.pt", normalizer.state_dict())

    def apply(self, name: str, device: torch.device) -> tuple[ImageStore, dict[str, Any]]:
        """The normalised images, with their colours and what they cost."""
        images, seconds = self.sites.images, 0.0
        if name in self.fitted:
            begin = time.perf_counter()
            images = ImageStore(self._normalized(name, device))
            seconds = time.perf_counter() - begin
        return images, {
            "fit_seconds": self.fit_seconds[name],
            "seconds": seconds,
            "megapixels": sum(height * width for height, width in images.shapes) / 1e6,
            **site_colours(self.sites, images),
        }

    def _normalized(self, name: str, device: torch.device) -> Iterator[np.ndarray]:
        normalizer, foreign = self.fitted[name], []
        for slide in self.sites.slides:
            try:
                normalizer.fit_source(self._read(slide) if len(slide) > 1 else None)
            except tissue.NoTissueError:  # Each image is then judged on its own.
                normalizer.fit_source(None)
            for index, image in zip(slide, self._read(slide), strict=True):
                result, is_unchanged = normalizer(image.to(device), return_blank=True)
                if is_unchanged and tissue.judge(image[None], H_AND_E).foreign[0]:
                    foreign.append(self.sites.records[index].name)
                yield result.permute(1, 2, 0).cpu().numpy()
        if foreign:
            self.sites.notes.append(
                f"{name} left images unchanged that do not look like H&E: {first_few(foreign)}."
            )

    def _read(self, indices: Iterable[int]) -> Iterator[Tensor]:
        return map(self.sites.images.read, indices)


def site_colours(sites: Sites, images: ImageStore) -> dict[str, Any]:
    """Each site's mean RGB over what was tissue before normalising, and their spread."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for index, site in enumerate(sites.site_of):
        before, after = (
            subsample(store.read(index)[None], _MEASURED_PIXELS) for store in (sites.images, images)
        )
        is_tissue = tissue.sample(before, H_AND_E).tissue
        totals[site] += sums(torch.cat([to_levels(after) * is_tissue, is_tissue], 1))[0]
    colours = {site: total[:3] / total[3] for site, total in totals.items() if total[3]}
    return {
        "colours": {site: colour.tolist() for site, colour in colours.items()},
        "spread": float(np.std([*colours.values()], 0).mean()) if colours else np.nan,
    }
