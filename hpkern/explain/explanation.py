"""What an `Explainer` returns."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from hpkern.explain import rendering
from hpkern.explain.margins import Margins
from hpkern.explain.targets import AGAINST

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_DRAWN_CLASSES = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Explanation:
    """K maps for each of N inputs. Everything is on the inputs' device, and detached.

    Attributes:
        maps: (N, K, *input size), from 0 to 1, which is the most evidence for the class.
        raw: (N, K, *feature size), signed: before ReLU, resizing and min-max.
        logits: (N, classes). With a `target`, the model's own output if it is or holds a tensor.
        classes: (N, K), the class of each map; -1 for the evidence against a single output.
        blank: (N, K) bool, for maps that are zeros because they had no contrast.
        layer: The name of the layer that was explained.
        inputs: The batch that was explained, as (N, C, *input size); not a copy.
        probabilities: (N, classes): the logits' softmax, a single logit's sigmoid, or the output
            of a model that ends in either. None with a `target`.
        margins: If the model crops its input, what `raw` leaves out at the start and the end of
            each axis; negative if it pads. Everything else allows for them.
    """

    maps: Tensor
    raw: Tensor
    logits: Tensor
    classes: Tensor
    blank: Tensor
    layer: str
    inputs: Tensor
    probabilities: Tensor | None = None
    margins: Margins = ()

    def overlay(
        self, images: Tensor | None = None, colormap: str = "turbo", alpha: float = 0.5
    ) -> Tensor:
        """The maps in colour over the images, as RGB uint8 (N, K, 3, *size).

        Args:
            images: (N, C, *size), of any size; by default, the inputs. Anything but uint8 is
                stretched over its own range. Unless there are three channels, the first is shown.
            colormap: As for `hpkern.functional.cam_overlay`.
            alpha: The colours' opacity.
        """
        return rendering.overlays(self._checked(images), self._placed(), colormap, alpha)

    def draw(
        self,
        index: int = 0,
        images: Tensor | None = None,
        colormap: str = "turbo",
        alpha: float = 0.5,
        names: Sequence[str] | None = None,
    ) -> "Figure":
        """A matplotlib figure of one input's maps, which its `savefig` writes to a file.

        An image gets one overlay for each class, a signal one plot, and a volume a row of three
        slices through the map's peak. `names` holds every class's name; the rest is as for
        `overlay`.
        """
        from hpkern.explain import figures  # imports matplotlib

        count, classes = self.classes.shape
        if not -count <= index < count:
            raise IndexError(f"index {index} is out of range for {count} inputs")
        if classes > _MAX_DRAWN_CLASSES:
            raise ValueError(f"a figure holds {_MAX_DRAWN_CLASSES} classes at most, got {classes}")
        if names is not None and len(names) <= (last := max(int(self.classes[index].max()), 0)):
            raise ValueError(f"names must cover class {last}, got {len(names)} names")
        titles = [self._title(index, k, names) for k in range(classes)]
        image, raw = self._checked(images)[index], self._placed()[index]
        if image.dim() == 2:
            return figures.of_signal(image, self.maps[index], titles, colormap, alpha)
        pictures = rendering.overlays(image[None], raw[None], colormap, alpha)[0]
        if image.dim() == 3:
            return figures.of_image(pictures, titles)
        return figures.of_volume(pictures, raw, titles)

    def _placed(self) -> Tensor:
        return rendering.over_input(self.raw, self.inputs.shape[2:], self.margins)

    def _title(self, index: int, k: int, names: Sequence[str] | None) -> str:
        chosen = int(self.classes[index, k])
        column = max(chosen, 0)
        if names is None:
            name = f"{'score' if self.probabilities is None else 'class'} {column}"
        elif self.probabilities is not None and self.probabilities.shape[1] == 1:
            name = str(names[-1])  # of a pair of names, a single logit is the second's
        else:
            name = str(names[column])
        heading = f"evidence {'against' if chosen == AGAINST else 'for'} {name}"
        if self.blank[index, k]:
            heading += " (blank)"
        elif not self.raw[index, k].isfinite().all():
            heading += " (not finite)"
        if self.probabilities is None:
            return heading
        return f"{heading}\nprobability {self.probabilities[index, column]:.1%}"

    def _checked(self, images: Tensor | None) -> Tensor:
        if images is None:
            return self.inputs
        if not isinstance(images, Tensor):
            raise TypeError(f"images must be a tensor, got {type(images).__name__}")
        shape, given = tuple(self.inputs.shape), tuple(images.shape)
        if (len(given), given[:1]) != (len(shape), shape[:1]) or given[1] not in (1, 3, shape[1]):
            raise ValueError(f"images must be (N, C, *size) like the inputs {shape}, got {given}")
        return images.detach().to(self.raw.device)
