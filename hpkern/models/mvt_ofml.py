"""MVT-OFML (Li et al. 2024): a ResNet and a multi-view Transformer under shared classifiers."""

import torch
from timm.models import ResNet
from torch import Tensor, nn

from hpkern.explain.explainer import Explainer
from hpkern.models.multi_view import MultiViewTransformer, PlainTransformer, linear_head
from hpkern.ops.cam.functional import cam

TAPS = (1, 2, 3)
_LAST_TOKENS = "transformer.middle.encoder.blocks.last.norm1"


class MvtOfml(nn.Module):
    """Either branch alone, or both. Calling it gives the logits of the head that predicts.

    | Head | Exists | Logits |
    |---|---|---|
    | resnet, transformer | for each branch, unless there is a joint head | of its last features |
    | ensemble | with `ensemble` | the mean of those two |
    | fusion | with `fusion` | linear in the pooled maps of both branches at `tap` |
    | joint | for two branches with neither | linear in the last features of both |

    The last of these that exists predicts, and `output` names it.

    Args:
        resnet: A timm ResNet. Its own classifier is removed.
        tap: 1 is the ResNet's stem, 2 its `layer1` and 3 its `layer2`. In the Transformer it is
            the middle view after that many blocks.
    """

    def __init__(
        self,
        classes: int,
        resnet: ResNet | None,
        transformer: MultiViewTransformer | PlainTransformer | None,
        *,
        ensemble: bool = True,
        fusion: bool = True,
        tap: int = 3,
    ) -> None:
        super().__init__()
        if tap not in TAPS:
            raise ValueError(f"tap must be one of {TAPS}, got {tap}")
        widths = {}
        if resnet is not None:
            if not isinstance(resnet, ResNet):
                raise TypeError(f"expected a timm ResNet, got {type(resnet).__name__}")
            resnet.reset_classifier(0)
            widths["resnet"] = resnet.num_features
        if transformer is not None:
            widths["transformer"] = transformer.width
        needed = 2 if ensemble or fusion else 1
        if len(widths) < needed:
            raise ValueError(
                f"ensemble={ensemble} with fusion={fusion} needs {needed} of the two branches, "
                f"got {list(widths)}"
            )

        if fusion and resnet is not None:
            widths["fusion"] = resnet.feature_info[tap - 1]["num_chs"] + widths["transformer"]
        elif len(widths) == 2 and not ensemble:
            widths = {"joint": sum(widths.values())}
        self.resnet, self.transformer = resnet, transformer
        self.classifiers = nn.ModuleDict(
            {head: linear_head(width, classes) for head, width in widths.items()}
        )
        self.ensemble, self.tap = ensemble, tap
        self.output = "ensemble" if ensemble and not fusion else list(widths)[-1]

    def forward(self, images: Tensor) -> Tensor:
        if self.output == "fusion":  # layers past the tap serve training only
            return self.classifiers["fusion"](_pooled(*self.tapped(images)))
        return self.heads(images)[0][self.output]

    def heads(self, images: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Every head's logits (N, K), and the features (N, C) that the prediction is linear in."""
        last: dict[str, Tensor] = {}
        tapped: list[Tensor] = []
        if self.resnet is not None:
            final, (local,) = self.resnet.forward_intermediates(images, [self.tap - 1])
            last["resnet"] = _pooled(final)
            tapped.append(local)
        if self.transformer is not None:
            last["transformer"], tokens = self.transformer(images, self.tap)
            tapped.append(tokens)

        logits = {
            head: self.classifiers[head](last[head]) for head in last if head in self.classifiers
        }
        if self.ensemble:
            logits["ensemble"] = (logits["resnet"] + logits["transformer"]) / 2
        features = _pooled(*tapped) if self.output == "fusion" else torch.cat([*last.values()], 1)
        if self.output not in logits:
            logits[self.output] = self.classifiers[self.output](features)
        return logits, features

    def tapped(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The two feature maps that the fusion head reads: the ResNet's, and the Transformer's."""
        if self.output != "fusion" or self.resnet is None or self.transformer is None:
            raise ValueError(f"expected a model with a fusion head, got one with {self.output}")
        _, (local,) = self.resnet.forward_intermediates(images, [self.tap - 1], stop_early=True)
        return local, self.transformer.tapped(images, self.tap)

    def fusion_maps(self, images: Tensor, aligned: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """The fusion head's logits, and each branch's signed maps (N, K, h, w) of all classes.

        The two maps' means add up to the logits less the bias. `aligned` resizes the Transformer's
        maps to the ResNet's.
        """
        local, tokens = self.tapped(images)
        head = self.classifiers["fusion"]
        first, second = head.get_parameter("weight").split([local.shape[1], tokens.shape[1]], 1)
        return (
            head(_pooled(local, tokens)),
            cam(local, first, relu=False, normalize=False),
            cam(tokens, second, local.shape[2:] if aligned else None, relu=False, normalize=False),
        )

    def maps(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction's logits, and its signed maps (N, K, h, w) of all classes.

        With a fusion head they are the sum of `fusion_maps`. Otherwise they are Grad-CAM at the
        ResNet's last stage or, without a ResNet, at the tokens that the last block attends to.
        """
        if self.output == "fusion":
            logits, first, second = self.fusion_maps(images, aligned=True)
            return logits, first + second
        # The layouts are known, so the explainer need not measure them at every call.
        if self.resnet is None and self.transformer is not None:
            explain = Explainer(self, _LAST_TOKENS, reshape=self.transformer.middle.as_map)
        else:
            explain = Explainer(self, "resnet.layer4", reshape=lambda features: features)
        explanation = explain(images, "all")
        return explanation.logits, explanation.raw


def _pooled(*maps: Tensor) -> Tensor:
    return torch.cat([each.mean((2, 3)) for each in maps], 1)
