"""What the held-out images' maps say, beside what the network says."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from hpkern.data.images.image_set import ImageSet
from hpkern.explain.relevance import relevance_index
from hpkern.metrics.intervals import MIN_GROUPS, bootstrap_mean
from hpkern.recipes.cam_audit.localization import Pointing, pointing
from hpkern.recipes.cam_audit.settings import Relevance, Settings
from hpkern.recipes.classification.outputs import prediction_rows, score_images

_MAX_MAPS_IN_A_PICTURE = 3


@dataclass(frozen=True)
class HeldOut:
    """Each tested image once, under the fold that held it out."""

    indices: list[int]
    folds: list[int]
    logits: Tensor
    raw: Tensor
    """Signed maps, (N, K, h, w)."""
    map_logits: Tensor
    """The logits of the checkpoint behind the maps, which the paper chooses by another rule."""


class Audit:
    def __init__(self, settings: Settings, images: ImageSet, tested: HeldOut) -> None:
        self.settings, self.images, self.tested = settings, images, tested
        self.labels = torch.tensor([images.labels[index] for index in tested.indices])
        self.relevance, self.sums = relevance_index(
            tested.raw, settings.relevance, return_sums=True
        )
        self.by_maps, self.by_network = self.relevance.argmax(1), tested.map_logits.argmax(1)
        first, second = self.relevance.topk(2).values.T
        self.margins = first - second
        self.disagrees = self.by_maps != self.by_network
        self.near_ties = self.margins < settings.near_tie
        self.pointing = [self._pointing(row) for row in range(len(self.labels))]

    def results(self) -> dict[str, Any]:
        tested, positive = self.tested, self.settings.positive_class(self.images.classes)
        modes = {
            mode: self._scores_of(relevance_index(tested.raw, mode).argmax(1))
            for mode in get_args(Relevance)
        }
        results: dict[str, Any] = {
            "network": score_images(self.settings, self.images, tested.indices, tested.logits),
            "maps": modes,
            "relevance": {
                "mode": self.settings.relevance,
                "all": self._summary(torch.ones_like(self.disagrees)),
            },
            "disagreements": int(self.disagrees.sum()),
            "near_ties": int(self.near_ties.sum()),
            "localization": self._localization(),
        }
        if positive is not None:
            results["all_positive"] = self._scores_of(torch.full_like(self.labels, positive))
        if self.settings.protocol == "paper":
            results["map_network"] = self._scores_of(self.by_network)
        else:
            results["relevance"]["by_true_class"] = {
                self.images.classes[label]: self._summary(self.labels == label)
                for label in self.labels.unique().tolist()
            }
        return results

    def rows(self) -> Iterator[dict[str, Any]]:
        """The rows of predictions.csv."""
        classes = self.images.classes
        columns: dict[str, Any] = {
            "fold": [fold + 1 for fold in self.tested.folds],
            "map prediction": [classes[label] for label in self.by_maps.tolist()],
        }
        for title, values in ("relevance", self.relevance), ("map sum", self.sums):
            names = (f"{title} {name}" for name in classes)
            columns.update(zip(names, values.T.tolist(), strict=True))
        if any(self.pointing):
            columns["peak on mask"] = [each and each.peak for each in self.pointing]
        return prediction_rows(self.images, self.tested.indices, self.tested.logits, **columns)

    def gallery(self) -> Iterator[tuple[int, Tensor, str]]:
        """Disagreements, then near ties, then the network's mistakes; the closest calls first."""
        mistakes = self.by_network != self.labels
        priority = (~self.disagrees, ~self.near_ties, ~(self.near_ties | mistakes), self.margins)
        keys = list(zip(*(each.tolist() for each in priority), strict=True))
        for row in sorted(range(len(keys)), key=keys.__getitem__)[: self.settings.gallery]:
            called = [int(each[row]) for each in (self.labels, self.by_network, self.by_maps)]
            ranked = self.relevance[row].argsort(descending=True)[:2].tolist()
            shown = sorted(list(dict.fromkeys(called + ranked))[:_MAX_MAPS_IN_A_PICTURE])
            caption = self._caption(row, called, shown)
            yield self.tested.indices[row], self.tested.raw[row, shown], caption

    def _caption(self, row: int, called: Sequence[int], shown: Sequence[int]) -> str:
        classes = self.images.classes
        true, network, maps = (classes[label] for label in called)
        flags = {"Disagreement. ": self.disagrees[row], "Near tie. ": self.near_ties[row]}
        shares = ", ".join(f"{classes[k]} {self.relevance[row, k]:.3f}" for k in shown)
        return (
            "".join(flag for flag, raised in flags.items() if raised)
            + f"True: {true}; network: {network}; maps: {maps}. Maps shown, with index: {shares}."
        )

    def _scores_of(self, predictions: Tensor) -> dict[str, Any]:
        """Scores of bare labels, which have no ranking and so no AUC."""
        indices, logits = self.tested.indices, self.tested.map_logits
        scores = score_images(self.settings, self.images, indices, logits, predictions)

        def unranked(estimates: dict[str, Any]) -> dict[str, Any]:
            return {name: each for name, each in estimates.items() if name != "auc"}

        return {
            "confusion": scores["confusion"],
            "overall": unranked(scores["overall"]),
            "per_class": {name: unranked(each) for name, each in scores["per_class"].items()},
            "agreement": (predictions == self.by_network).double().mean().item(),
        }

    def _summary(self, chosen: Tensor) -> dict[str, dict[str, Any]]:
        """Each class's index over some images. The paper's interval takes them for independent."""
        groups = self._groups(chosen.nonzero()[:, 0].tolist())
        summary = {}
        for name, values in zip(
            self.images.classes, self.relevance[chosen].double().T, strict=True
        ):
            deviation = values.std().item() if len(values) > 1 else math.nan
            mean = bootstrap_mean(values.numpy(), groups)
            if self.settings.protocol == "paper" and len(values) >= MIN_GROUPS:
                margin = 1.96 * deviation / math.sqrt(len(values))
                mean["low"], mean["high"] = mean["value"] - margin, mean["value"] + margin
            summary[name] = {**mean, "sd": deviation, "images": len(values)}
        return summary

    def _groups(self, rows: Sequence[int]) -> list[str]:
        return [self.images.groups[self.tested.indices[row]] for row in rows]

    def _pointing(self, row: int) -> Pointing | None:
        """Where the true class's map points. An empty mask marks no lesion to point at."""
        mask = self.images.mask(self.tested.indices[row])
        if mask is None or not mask.any():
            return None
        return pointing(self.tested.raw[row, self.labels[row]], mask)

    def _localization(self) -> dict[str, Any] | None:
        masked = [row for row, each in enumerate(self.pointing) if each]
        if not masked:
            return None
        by_class: dict[str, list[int]] = {}
        for row in masked:
            by_class.setdefault(self.images.classes[self.labels[row]], []).append(row)
        return {
            "all": self._pointing_summary(masked),
            "by_true_class": {
                name: self._pointing_summary(by_class[name]) for name in sorted(by_class)
            },
        }

    def _pointing_summary(self, rows: Sequence[int]) -> dict[str, Any]:
        groups = self._groups(rows)
        peak, chance, centre = torch.tensor([self.pointing[row] for row in rows]).T
        values = {"peak": peak, "chance": chance, "centre": centre, "above_chance": peak - chance}
        means = {name: bootstrap_mean(each.numpy(), groups) for name, each in values.items()}
        return {"images": len(rows), **means}
