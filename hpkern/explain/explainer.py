"""`Explainer`."""

import contextlib
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hpkern.explain import graph, layers, rendering, running, targets
from hpkern.explain.explanation import Explanation
from hpkern.explain.margins import Margins, measure_margins
from hpkern.explain.methods import METHODS
from hpkern.explain.running import ModelCall
from hpkern.explain.survey import Choice, UnsuitableLayer, call_count_error


class Explainer:
    """Class activation maps for a classifier of signals, images or volumes.

    A call runs the model once, in evaluation mode, and differentiates only what follows the layer.
    It works under `no_grad`, `inference_mode` and autocast, and leaves the model as it was. The
    first call also runs the model a few times on one input, to measure how the layer's positions
    lie over the input's, so keep the explainer for the next batch.

    Args:
        model: Takes (N, C, L), (N, C, H, W) or (N, C, D, H, W), or has the channels on another
            axis. It may be compiled, or in DataParallel or DDP.
        layer: A module of the model, or its name. By default, the last feature map that follows
            the input and influences the output.
        method: "cam", "gradcam", "gradcam++", "xgradcam", "hirescam" or "layercam".
        reshape: Turns the layer's output into (N, C, *positions), in the order of the input's
            axes. It is taken on trust, for a layer whose layout cannot be measured.
    """

    def __init__(
        self,
        model: nn.Module,
        layer: nn.Module | str | None = None,
        method: str = "gradcam",
        *,
        reshape: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.method = re.sub(r"[-_ ]", "", str(method).lower()).replace("plusplus", "++")
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {list(METHODS)}, got {method!r}")
        if reshape and layer is None:
            raise ValueError("reshape describes one layer's output, so it needs layer= too")
        self.model = running.unwrap(model)
        self._layer = None if layer is None else layers.named_layer(self.model, model, layer)
        self._reshape = reshape
        # By the kind of call, and then by the shape of one input.
        self._choices: dict[Hashable, dict[torch.Size, Choice]] = {}
        self._margins: dict[Hashable, Margins] = {}

    def __call__(
        self,
        inputs: Tensor,
        classes: targets.Classes = None,
        *,
        target: targets.Target | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Explanation:
        """Explain K classes for each of N inputs.

        Args:
            inputs: A batch, as the model takes it.
            classes: None for each image's prediction; an int or a list, for every image; an (N, K)
                tensor, per image; or "all". Of a single output, class 0 is the evidence for it,
                and -1 the evidence against it.
            target: A function from the model's output to scores, (N,) or (N, K), which take the
                place of the logits, and are all explained unless `classes` is given. Each image's
                scores must depend on that image alone.
            args: The model's further inputs: it is called as `model(inputs, *args, **kwargs)`.
            kwargs: Its keyword inputs.
        """
        call = ModelCall(self.model, inputs, args, {} if kwargs is None else kwargs)
        if target and classes is None:
            classes = "all"
        wanted = targets.parse_classes(classes, len(inputs))
        choices = self._choices.setdefault(_kind_of(call, target), {})
        with running.borrowed(self.model):
            if choice := choices.get(inputs.shape[1:]) or _resizable_choice(choices):
                with contextlib.suppress(UnsuitableLayer):  # this call takes another path
                    return self._explain(call, choice, wanted, target, is_new=False)
            if self._layer is None:
                choice = layers.find_layer(call, target)
            elif self._reshape is None:
                choice = layers.check_layer(call, self._layer, target)
            else:
                choice = layers.trust_layer(call, self._layer, self._reshape)
            explanation = self._explain(call, choice, wanted, target, is_new=True)
        if choice.is_final:
            choices[inputs.shape[1:]] = choice
        return explanation

    def _explain(
        self,
        call: ModelCall,
        choice: Choice,
        wanted: targets.ParsedClasses,
        target: targets.Target | None,
        is_new: bool,
    ) -> Explanation:
        with running.capturing(call, [choice.layer_call.layer]) as (output, captured):
            if len(captured) != choice.calls:
                raise call_count_error(choice.name, len(captured))
            layer_output = captured[choice.layer_call]
            self._check_output(layer_output.detach(), choice, call.inputs)
            features = self._view(layer_output.detach(), choice)

            scores = targets.scores_of(output, target, len(call.inputs))
            probabilities = None
            if target is None:
                probabilities = targets.probabilities_of(
                    scores, graph.ends_in_probabilities(scores)
                )
            classes = targets.choose_classes(wanted, scores, probabilities)
            maps = []
            for column in classes.split(1, dim=1):
                gradient = _gradient(scores, column, layer_output, choice)
                if is_new:  # this reads values, which synchronises a GPU
                    self._check_gradient(gradient, choice)
                weights = METHODS[self.method](features, self._view(gradient, choice))
                maps.append(rendering.weighted_sum(features, weights))

        raw = torch.cat(maps, 1)
        channel_axis = choice.layout.input_channel_axis if choice.layout else 1
        inputs = call.inputs.detach().movedim(channel_axis, 1)
        size, margins = inputs.shape[2:], self._margins_of(call, choice, channel_axis)
        normalized, blank = rendering.normalized(rendering.over_input(raw, size, margins), size)
        logits = targets.main_tensor(output)
        return Explanation(
            maps=normalized,
            raw=raw,
            logits=(scores if logits is None or not target else logits).detach(),
            classes=classes,
            blank=blank,
            layer=choice.name,
            inputs=inputs,
            probabilities=probabilities,
            margins=margins,
        )

    def _margins_of(self, call: ModelCall, choice: Choice, channel_axis: int) -> Margins:
        """A crop to a fixed size, or padding to a multiple, differs for each size of input."""
        if self._reshape:
            return ()
        key = _kind_of(call, None), call.inputs.shape[1:], choice.layer_call
        if key not in self._margins:
            self._margins[key] = measure_margins(call, choice.layer_call, channel_axis)
        return self._margins[key]

    def _view(self, output: Tensor, choice: Choice) -> Tensor:
        """The layer's output, or its gradient, as (N, C, *positions)."""
        if self._reshape:
            output = self._reshape(output)
        return choice.layout.view(output) if choice.layout else output

    def _check_output(self, output: Tensor, choice: Choice, inputs: Tensor) -> None:
        if self._reshape:
            output = self._reshape(output)
        if not isinstance(output, Tensor):
            raise TypeError(f"reshape must return a tensor, got {type(output).__name__}")
        if choice.layout:
            fits = choice.layout.fits(output, inputs)
        else:
            fits = output.dim() == inputs.dim() and len(output) == len(inputs)
        if not fits:
            raise UnsuitableLayer(
                f"layer {choice.name!r} gives {tuple(output.shape)}, which is no feature map of "
                f"inputs {tuple(inputs.shape)}; choose another layer, or pass a reshape= that "
                "makes it (N, C, *positions)"
            )

    def _check_gradient(self, gradient: Tensor, choice: Choice) -> None:
        gradient = gradient.nan_to_num()  # a NaN proves nothing
        if gradient.any() and not self._view(gradient, choice).any():
            raise UnsuitableLayer(
                f"the output does not depend on the patches of layer {choice.name!r}: only the "
                "class token is read after it. Choose a layer before the last attention, "
                "such as the last block's first norm, or leave layer=None"
            )


def _kind_of(call: ModelCall, target: targets.Target | None) -> Hashable:
    """What may send a model down another path: its options, and which inputs it is given."""
    given = [*enumerate(call.args), *call.kwargs.items()]
    options = frozenset(
        (name, value if isinstance(value, (bool, str)) else type(value)) for name, value in given
    )
    return call.inputs.dim(), target is None, options


def _resizable_choice(choices: dict[torch.Size, Choice]) -> Choice | None:
    """Scans differ in size, and measuring each size anew would cost more than explaining it."""
    resizable = (each for each in choices.values() if each.layout and each.layout.is_resizable)
    return next(resizable, None)


def _gradient(scores: Tensor, classes: Tensor, output: Tensor, choice: Choice) -> Tensor:
    """The gradient of each image's class (N, 1) with respect to the layer's output."""
    signs = torch.where(classes == targets.AGAINST, -1, 1).to(scores.dtype)
    upstream = torch.zeros_like(scores).scatter_(1, classes.clamp(min=0), signs)
    [gradient] = running.gradients(scores, [output], upstream)
    if gradient is None:
        raise UnsuitableLayer(
            f"the output does not depend on layer {choice.name!r}: the layer's result is unused, "
            "detached on the way, or inside a checkpoint with use_reentrant=True"
        )
    return gradient
