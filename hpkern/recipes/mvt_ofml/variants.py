"""The paper's ablations, as positions of five switches."""

from typing import Any, Literal, NamedTuple

Ablation = Literal["A", "B", "C", "D", "E", "F", "G", "full"]
Transformer = Literal["none", "plain", "multi-view"]


class Variant(NamedTuple):
    resnet: bool
    transformer: Transformer
    ensemble: bool = False
    fusion: bool = False
    mixup: bool = False
    tap: int = 3


SWITCHES = ("resnet", "transformer", "ensemble", "fusion", "mixup")
ABLATIONS: dict[Ablation, Variant] = {
    "A": Variant(True, "none"),
    "B": Variant(False, "plain"),
    "C": Variant(True, "plain"),
    "D": Variant(True, "multi-view"),
    "E": Variant(True, "multi-view", ensemble=True),
    "F": Variant(True, "multi-view", fusion=True),
    "G": Variant(True, "multi-view", ensemble=True, fusion=True),
    "full": Variant(True, "multi-view", ensemble=True, fusion=True, mixup=True),
}


def switched(ablation: Ablation, **switches: Any) -> tuple[str, Variant]:
    """An ablation with some switches moved, under the paper's name for it if there is one."""
    base = ABLATIONS[ablation]
    variant = base._replace(**switches)
    moved = [_word(name, to) for name, to in switches.items() if to != getattr(base, name)]
    known = {each: name for name, each in ABLATIONS.items()}
    name = known.get(variant, "-".join([ablation, *moved]))
    branches = [variant.resnet, variant.transformer != "none"]
    if not any(branches):
        raise ValueError(f"the model {name} has neither a ResNet nor a Transformer")
    if not all(branches) and (variant.ensemble or variant.fusion):
        raise ValueError(
            f"the ensemble and fusion heads need both branches, but the model {name} has one; "
            "pass --no-ensemble --no-fusion, or choose --ablation A or B"
        )
    return name, variant


def _word(switch: str, position: bool | str) -> str:
    if position in (False, "none"):
        return f"no-{switch}"
    return switch if position is True else str(position)
