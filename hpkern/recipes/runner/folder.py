"""The run folder's format: claiming one, and reading a finished one.

settings.json     the format version, the recipe and its settings
splits.json       which cases are in which part
contents.json     a digest of each data file; runs from 0.2.0 have none
NAME/last.ckpt    Lightning's checkpoint, while the training NAME is under way
NAME/model.pt     its chosen weights, a state_dict
NAME/metrics.json its curves and times; marks it as done
report.html
results.json      written last; marks the run as finished
"""

import json
import pickle
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import pydantic_core
import torch
from torch import Tensor, nn

import hpkern
from hpkern import _files
from hpkern.data.contents import Contents, changes
from hpkern.data.folders import first_few
from hpkern.recipes.settings import RecipeSettings

FORMAT = 1
SETTINGS, SPLITS, RESULTS, REPORT = "settings.json", "splits.json", "results.json", "report.html"
CHECKPOINT, MODEL, METRICS = "last.ckpt", "model.pt", "metrics.json"
CONTENTS, LOCK, SCRATCH = "contents.json", ".lock", ".scratch"

_Settings = TypeVar("_Settings", bound=RecipeSettings)


@dataclass(frozen=True)
class SavedRun(Generic[_Settings]):
    folder: Path
    settings: _Settings
    results: dict[str, Any]
    """As in results.json, where None stands for a number that was not finite."""

    def weights(self, training: str) -> dict[str, Tensor]:
        return load_tensors(self.folder / training / MODEL)

    def trainings_named(self, model: str | None, arm: str) -> list[dict[str, Any]]:
        """Of results["trainings"], those whose name or `arm` entry is `model`; all for None."""
        trainings = self.results["trainings"]
        check_model(model, dict.fromkeys(each[key] for key in (arm, "name") for each in trainings))
        return [each for each in trainings if model in (None, each[arm], each["name"])]


def check_model(model: str | None, models: Collection[str]) -> None:
    if model is not None and model not in models:
        raise ValueError(f"--model must be one of {', '.join(models)}; got {model!r}")


def recipe_of(folder: Path) -> str:
    return _header(folder)["recipe"]


def load_run(folder: Path, settings: type[_Settings]) -> SavedRun[_Settings]:
    """A finished run of the recipe that has these settings."""
    header = _header(folder)
    if header["recipe"] != settings.recipe:
        raise ValueError(f"{folder} is a {header['recipe']} run; expected {settings.recipe}")
    if not (folder / RESULTS).exists():
        raise ValueError(f"the run {folder} is not finished; its training command resumes it")
    return SavedRun(folder, settings(**header["settings"]), read_json(folder / RESULTS))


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
    before = {"recipe": header["recipe"], **header["settings"]}
    now = {"recipe": settings.recipe, **settings.model_dump(mode="json")}
    # Where the data lie does not matter if `claim` can compare what they hold.
    free = {*settings.machine, "data"} if (folder / CONTENTS).exists() else settings.machine
    changed = [
        f"{name} was {before[name]} and is now {value}"
        for name, value in now.items()
        if name not in free and before.get(name, value) != value
    ]
    if changed and _holds_work(folder):
        raise ValueError(
            f"{folder} holds an unfinished run with other settings: {'; '.join(changed)}. "
            "Repeat its command, or choose another --out"
        )


def claim(folder: Path, settings: RecipeSettings, splits: Any, contents: Contents) -> None:
    """Start or resume a run in a folder whose lock is held."""
    check_free(folder, settings)
    if (folder / SETTINGS).exists():
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        for draft in list(folder.rglob(".draft-*/")):
            shutil.rmtree(draft)
    if not _holds_work(folder):
        header = {"format": FORMAT, "hpkern": hpkern.__version__, "recipe": settings.recipe}
        write_json(folder / SETTINGS, {**header, "settings": settings.model_dump(mode="json")})
        write_json(folder / SPLITS, splits)
    elif cause := _change_of_data(folder, splits, contents):
        raise ValueError(
            f"the data have changed since the run {folder} began: {cause}. "
            "Restore them, or choose another --out"
        )
    write_json(folder / CONTENTS, {name: each.digest for name, each in contents.items()})


def _change_of_data(folder: Path, splits: Any, contents: Contents) -> str | None:
    if (folder / CONTENTS).exists() and (found := changes(read_json(folder / CONTENTS), contents)):
        return first_few(found)
    if read_json(folder / SPLITS) != json.loads(_to_json(splits)):
        return f"they no longer match its {SPLITS}"
    return None


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")}


def _holds_work(folder: Path) -> bool:
    """False for a run that failed at once, as on too large a batch, and so may start afresh."""
    return bool(_names_in(folder) - {SETTINGS, SPLITS, CONTENTS})


def _header(folder: Path) -> dict[str, Any]:
    header = read_json(folder / SETTINGS) if (folder / SETTINGS).is_file() else None
    if not isinstance(header, dict) or not {"format", "recipe", "settings"} <= header.keys():
        raise ValueError(f"{folder} is not a run folder: it has no {SETTINGS} from `hpkern train`")
    if header["format"] != FORMAT:
        raise ValueError(
            f"{folder} has format {header['format']}, and this hpkern reads {FORMAT}; upgrade it"
        )
    return header


def _to_json(data: Any, inf_nan_mode: Any = "null") -> bytes:
    return pydantic_core.to_json(
        data, indent=1, inf_nan_mode=inf_nan_mode, fallback=lambda array: array.tolist()
    )


def as_plain_data(data: Any) -> Any:
    """Lists, dicts, text and numbers as JSON holds them, but keeping NaN and infinity."""
    return json.loads(_to_json(data, "constants"))


def write_json(path: Path, data: Any) -> None:
    _files.replace_file(path, lambda draft: draft.write_bytes(_to_json(data)))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def copy_of_weights(network: nn.Module) -> dict[str, Tensor]:
    weights = network.state_dict()
    for name, value in weights.items():
        if isinstance(value, Tensor):
            weights[name] = value.to("cpu", copy=True)
    return weights


def save_tensors(path: Path, data: Any) -> None:
    _files.replace_file(path, lambda draft: torch.save(data, draft))


def load_tensors(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
