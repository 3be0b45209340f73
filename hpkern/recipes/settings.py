"""The settings that every recipe has, and how presets, a YAML file and flags combine."""

import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt
from pydantic_core import ErrorDetails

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
    """The settings that describe the machine. They may change when a run resumes."""
    only_for_scores: ClassVar[tuple[str, ...]] = ()
    """The settings that no training depends on. They may change too."""
    retuned: ClassVar[tuple[str, ...]] = ()
    """The settings whose default or preset value has changed since 0.3.0. A run that it began
    keeps its own values of them, so that the same command still resumes it."""

    data: Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())] | None = None
    """The data set: a folder or a CSV file."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """The seed of the splits, the initial weights and the order of the data."""
    max_steps: PositiveInt | None = None
    """End every training of the run after at most this many steps."""
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    """The precision of training and validation; tests always use fp32. auto means bf16 where the
    hardware has it, and fp32 otherwise."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. auto means cuda if there is a GPU."""
    devices: PositiveInt = 1
    """The number of GPUs, or of CPU processes, on each machine. They share every batch. Under
    torchrun it is set for you."""
    nodes: PositiveInt = 1
    """The number of machines, which must all see the run folder. Under torchrun it is set for
    you."""
    workers: NonNegativeInt = 0
    """The number of processes that load data for each device."""
    checkpoint_seconds: pydantic.NonNegativeFloat = 60
    """How often to save a checkpoint, and so the most work that a killed run loses."""

    @classmethod
    def combine(
        cls,
        preset: str | None = None,
        config: Path | None = None,
        *,
        earlier: Mapping[str, Any] | None = None,
        **values: Any,
    ) -> Self:
        """The defaults, overridden by a preset, then by a YAML file, then by `values`.

        `earlier` holds what a resumed run began with, which overrides only the first two.
        """
        from_file = _read_yaml(config) if config else {}
        from_file |= {name: None for name, value in from_file.items() if cls._is_null(name, value)}
        preset_in_file = from_file.pop("preset", None)
        preset = preset or preset_in_file
        if preset is not None and str(preset) not in cls.presets:
            raise ValueError(f"preset must be one of {', '.join(cls.presets)}, got {preset!r}")
        try:
            from_preset = cls.presets[preset] if preset else {}
            return cls(**{**from_preset, **(earlier or {}), **from_file, **values})
        except pydantic.ValidationError as error:
            raise ValueError("; ".join(map(_explain, error.errors()))) from None

    @classmethod
    def types_of(cls, name: str) -> list[Any]:
        """The plain types and literal values in a setting's annotation, outermost first."""
        return _leaf_types(cls.model_fields[name].annotation)

    @classmethod
    def _is_null(cls, name: str, value: object) -> bool:
        """A setting that takes text can be the word null; only an empty value leaves it unset."""
        takes_text = name in cls.model_fields and {str, Path} & {*cls.types_of(name)}
        return value == "" or (not takes_text and value in ("null", "Null", "NULL", "~"))


class VolumeSettings(RecipeSettings):
    """The settings of every recipe that trains on volumes."""

    one_row_per_subject: bool = False
    """Accept a CSV file without a subject column, because no person has two of its rows."""


def _read_yaml(path: Path) -> dict[str, Any]:
    """Values stay text, as on the command line. YAML's own types would read 010 as 8."""
    text = path.read_bytes()
    try:
        values, root = yaml.load(text, yaml.BaseLoader), yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    if root is None or not isinstance(values, dict):
        raise ValueError(f"{path} must hold lines of `setting: value`, got {values!r}")
    names = [_setting_name(key.value) for key, _ in root.value]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"{path} sets {', '.join(twice)} more than once")
    return {_setting_name(key): value for key, value in values.items()}


def _setting_name(key: str) -> str:
    return key.strip().lower().lstrip("-").replace("-", "_")


def _leaf_types(annotation: object) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        return [] if annotation in (type(None), ...) else [annotation]
    if origin is Literal:
        return list(arguments)
    inner = arguments[:1] if origin is Annotated else arguments
    leaves = [leaf for each in inner for leaf in _leaf_types(each)]
    return [tuple, *leaves] if origin is tuple else leaves


def _explain(error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    name = str(error["loc"][0]).replace("_", "-")
    if error["type"] == "extra_forbidden":
        return f"there is no setting {name}; --help lists them"
    if error["type"] == "missing":
        return f"--{name} is required"
    return f"{name}: {message}, got {error['input']!r}"
