"""The run folder's format: claiming one, and reading a finished one.

settings.json     the format version, the recipe and its settings
splits.json       which cases are in which part
contents.json     a digest of each data file; runs from 0.2.0 have none
skipped.txt       the files in the data's folder that the run does not use, if there are any
NAME/last.ckpt    the checkpoint, while the training NAME is under way
NAME/model.pt     its chosen weights, a state_dict
NAME/metrics.json its curves and times; marks it as done
report.html
results.json      written last; marks the run as finished

Format 2 prepares volumes otherwise than format 1, and its weights have keys that 0.3.0 refuses.
A run that began in format 1 is marked as format 2 when it resumes, but goes on as it began.
"""

import json
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import pydantic
import pydantic_core
from torch import nn

import hpkern
from hpkern import _files
from hpkern.data.contents import Contents, changes
from hpkern.data.folders import first_few
from hpkern.data.tensor_files import load_weights, save_tensors
from hpkern.recipes.settings import RecipeSettings

FORMAT = 2
SETTINGS, SPLITS, RESULTS, REPORT = "settings.json", "splits.json", "results.json", "report.html"
CHECKPOINT, MODEL, METRICS = "last.ckpt", "model.pt", "metrics.json"
CONTENTS, SKIPPED, LOCK, SCRATCH = "contents.json", "skipped.txt", ".lock", ".scratch"

_Settings = TypeVar("_Settings", bound=RecipeSettings)
_Schema = TypeVar("_Schema")


class _Header(pydantic.BaseModel):
    format: int
    began_in_format: int = 1
    recipe: str
    settings: dict[str, Any]


class NamedTraining(pydantic.BaseModel):
    name: str
    """Its folder in the run, such as "bpca/seed0"."""


_Training = TypeVar("_Training", bound=NamedTraining)


@dataclass(frozen=True)
class SavedRun(Generic[_Settings]):
    folder: Path
    settings: _Settings

    def results(self, schema: type[_Schema]) -> _Schema:
        """The part of results.json that `schema` describes. A number that is not finite is None."""
        return read_json(self.folder / RESULTS, schema)

    def load_weights(self, network: nn.Module, training: str) -> None:
        load_weights(network, self.folder / training / MODEL)


def trainings_named(trainings: Sequence[_Training], model: str | None) -> list[_Training]:
    """Those that `--model` means: one by its name "bpca/seed0", all seeds by "bpca", or all."""
    arms = {each.name: each.name.partition("/")[0] for each in trainings}
    check_model(model, dict.fromkeys([*arms.values(), *arms]))
    return [each for each in trainings if model in (None, arms[each.name], each.name)]


def check_model(model: str | None, models: Collection[str]) -> None:
    if model is not None and model not in models:
        raise ValueError(f"--model must be one of {', '.join(models)}; got {model!r}")


def recipe_of(folder: Path) -> str:
    return _header(folder).recipe


def first_format(folder: Path) -> int:
    """The format by whose rules a training in this folder prepares its data."""
    is_begun = (folder / SETTINGS).exists() and _holds_work(folder)
    return _header(folder).began_in_format if is_begun else FORMAT


def earlier_settings(folder: Path, settings: RecipeSettings) -> dict[str, Any]:
    """The `retuned` settings of the run in this folder, if it began in an older format."""
    if first_format(folder) == FORMAT or (header := _header(folder)).recipe != settings.recipe:
        return {}
    return {name: value for name, value in header.settings.items() if name in settings.retuned}


def load_run(folder: Path, settings: type[_Settings]) -> SavedRun[_Settings]:
    """A finished run of the recipe that has these settings."""
    header = _header(folder)
    if header.recipe != settings.recipe:
        raise ValueError(f"{folder} is a {header.recipe} run; expected {settings.recipe}")
    if not (folder / RESULTS).exists():
        raise ValueError(f"the run {folder} is not finished; its training command resumes it")
    try:
        return SavedRun(folder, settings.combine(**header.settings))
    except ValueError as error:
        raise ValueError(f"cannot read {folder / SETTINGS}: {error}") from error


def check_free(folder: Path, settings: RecipeSettings) -> None:
    """Raise unless the folder holds no work yet, or an unfinished run with these settings."""
    _files.check_folder(folder)
    if not (folder / SETTINGS).exists():
        if folder.exists() and _names_in(folder):
            raise FileExistsError(f"{folder} holds files that are not a run; choose another --out")
        return
    header = _header(folder)
    if (folder / RESULTS).exists():
        raise FileExistsError(f"{folder} holds a finished run; choose another --out")
    before = {"recipe": header.recipe, **header.settings}
    now = {"recipe": settings.recipe, **settings.model_dump(mode="json")}
    may_change = {*settings.machine, *settings.only_for_scores}
    if (folder / CONTENTS).exists():  # `claim` then compares the data, wherever they now lie
        may_change.add("data")
    changed = [
        f"{name} was {before[name]} and is now {value}"
        for name, value in now.items()
        if name not in may_change and before.get(name, value) != value
    ]
    if changed and _holds_work(folder):
        raise ValueError(
            f"{folder} holds an unfinished run with other settings: {'; '.join(changed)}. "
            "Repeat its command, or choose another --out"
        )


def claim(folder: Path, settings: RecipeSettings, splits: object, contents: Contents) -> None:
    """Start or resume a run in a folder whose lock is held."""
    check_free(folder, settings)
    if (folder / SETTINGS).exists():
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        for draft in list(folder.rglob(".draft-*/")):  # the run's lock shows that they are stale
            shutil.rmtree(draft)
            draft.with_name(f"{draft.name}.lock").unlink(missing_ok=True)
    if not _holds_work(folder):
        _write_header(folder, settings, FORMAT)
        write_json(folder / SPLITS, splits)
    elif cause := _change_of_data(folder, splits, contents):
        remedy = "Restore them, or choose another --out"
        if first_format(folder) < FORMAT:
            remedy += ". If they are as they were, see how to upgrade in CHANGELOG.md"
        raise ValueError(f"the data have changed since the run {folder} began: {cause}. {remedy}")
    elif _header(folder).format < FORMAT:
        _write_header(folder, settings, first_format(folder))
    write_json(folder / CONTENTS, {name: each.digest for name, each in contents.items()})


def _write_header(folder: Path, settings: RecipeSettings, began_in_format: int) -> None:
    header = {"format": FORMAT, "began_in_format": began_in_format, "hpkern": hpkern.__version__}
    header |= {"recipe": settings.recipe, "settings": settings.model_dump(mode="json")}
    write_json(folder / SETTINGS, header)


def _change_of_data(folder: Path, splits: object, contents: Contents) -> str | None:
    if (folder / CONTENTS).exists():
        digests = read_json(folder / CONTENTS, dict[str, str])
        if found := changes(digests, contents):
            return first_few(found)
    if not _agrees(read_json(folder / SPLITS, object), json.loads(_to_json(splits))):
        return f"they no longer match its {SPLITS}"
    return None


def _agrees(before: object, now: object) -> bool:
    """Equal, but for the keys that a later version has added."""
    if isinstance(before, dict) and isinstance(now, dict):
        return all(key in now and _agrees(value, now[key]) for key, value in before.items())
    return before == now


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")}


def _holds_work(folder: Path) -> bool:
    """A run that failed at once, say on too large a batch, holds none and may start afresh."""
    return bool(_names_in(folder) - {SETTINGS, SPLITS, CONTENTS, SKIPPED})


def _header(folder: Path) -> _Header:
    if not (folder / SETTINGS).is_file():
        raise ValueError(f"{folder} is not a run folder: it has no {SETTINGS} from `hpkern train`")
    header = read_json(folder / SETTINGS, _Header)
    if not 1 <= header.format <= FORMAT:
        raise ValueError(
            f"{folder} has format {header.format}, and this hpkern reads 1 to {FORMAT}; upgrade it"
        )
    return header


def _to_json(data: object, inf_nan_mode: Literal["null", "constants"] = "null") -> bytes:
    return pydantic_core.to_json(
        data, indent=1, inf_nan_mode=inf_nan_mode, fallback=lambda array: array.tolist()
    )


def as_plain_data(data: dict[str, Any]) -> dict[str, Any]:
    """Lists, dicts, text and numbers as JSON holds them, but keeping NaN and infinity."""
    return json.loads(_to_json(data, "constants"))


def write_json(path: Path, data: object) -> None:
    _files.replace_file(path, lambda draft: draft.write_bytes(_to_json(data)))


def write_tensors(path: Path, data: object) -> None:
    _files.replace_file(path, lambda draft: save_tensors(data, draft))


def read_json(path: Path, schema: type[_Schema]) -> _Schema:
    try:
        return pydantic.TypeAdapter(schema).validate_json(path.read_bytes())
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise ValueError(f"cannot read {path}: it is damaged ({cause})") from error
