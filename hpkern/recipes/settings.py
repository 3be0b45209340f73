"""The settings that every recipe has, and how presets, a YAML file and flags combine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

Presets = Mapping[str, Mapping[str, Any]]
_Item = TypeVar("_Item")


def _listed(value: Any) -> list[Any]:
    items: list[Any] = []
    for each in value if isinstance(value, list | tuple) else [value]:
        items += map(str.strip, each.split(",")) if isinstance(each, str) else [each]
    return items


Several = Annotated[tuple[_Item, ...], BeforeValidator(_listed), Field(min_length=1)]
"""One value or more: `max,bpca`, a repeated flag, or a YAML list."""

Distinct = Annotated[Several[_Item], AfterValidator(lambda items: tuple(dict.fromkeys(items)))]
"""Several values, of which a repeated one counts once: the arms of a comparison."""


class RecipeSettings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )
    recipe: ClassVar[str]
    presets: ClassVar[Presets] = {}
    machine: ClassVar[tuple[str, ...]] = (
        "accelerator",
        "devices",
        "nodes",
        "workers",
        "checkpoint_seconds",
    )
    """These may change when a run resumes."""

    data: Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())] | None = None
    """The data set: a folder or a CSV file."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Fixes the splits, the first weights and the order of the data."""
    max_steps: PositiveInt | None = None
    """Caps every training of the run."""
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    """Of training; tests are in fp32. auto is bf16 where the hardware has it, else fp32."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """auto is cuda if there is a GPU."""
    devices: PositiveInt = 1
    """GPUs or CPU processes on each node, which share every batch. torchrun sets it."""
    nodes: PositiveInt = 1
    """Machines, which must all see the run folder. torchrun sets it."""
    workers: NonNegativeInt = 0
    """Processes that load data, for each device."""
    checkpoint_seconds: pydantic.NonNegativeFloat = 60
    """The most training that a killed run loses."""

    @classmethod
    def combine(cls, preset: str | None = None, config: Path | None = None, **values: Any) -> Self:
        """The defaults, overridden by a preset, then by a YAML file, then by `values`."""
        from_file = _read_yaml(config) if config else {}
        preset_in_file = from_file.pop("preset", None)
        preset = preset or preset_in_file
        if preset is not None and str(preset) not in cls.presets:
            raise ValueError(f"preset must be one of {', '.join(cls.presets)}, got {preset!r}")
        try:
            return cls(**{**(cls.presets[preset] if preset else {}), **from_file, **values})
        except pydantic.ValidationError as error:
            raise ValueError("; ".join(map(_explain, error.errors()))) from None


def _read_yaml(path: Path) -> dict[str, Any]:
    def field(key: Any) -> str:
        return str(key).strip().lower().lstrip("-").replace("-", "_")

    text = path.read_bytes()
    try:
        values, root = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if root is None or not isinstance(values, dict):
        raise ValueError(f"{path} must hold lines of `setting: value`, got {values!r}")
    names = [field(key.value) for key, _ in root.value]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"{path} sets {', '.join(twice)} more than once")
    return {field(key): value for key, value in values.items()}


def _explain(error: Any) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    name = error["loc"][0].replace("_", "-")
    if error["type"] == "extra_forbidden":
        return f"there is no setting {name}; --help lists them"
    if error["type"] == "missing":
        return f"--{name} is required"
    return f"{name}: {message}, got {error['input']!r}"
