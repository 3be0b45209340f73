"""`hpkern train`: a command for each recipe, whose flags are the fields of its settings."""

import importlib
import inspect
import typing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from hpkern.cli.errors import resumable
from hpkern.recipes import RECIPES

if TYPE_CHECKING:
    from hpkern.recipes.settings import RecipeSettings


class _Recipes(TyperGroup):
    """Builds a recipe's command when it is asked for, as its settings need an extra."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(RECIPES)

    def get_command(self, ctx: Any, cmd_name: str) -> TyperCommand | None:
        return command(f"hpkern.recipes.{cmd_name}") if cmd_name in RECIPES else None


app = typer.Typer(cls=_Recipes, no_args_is_help=True, help="Run a training recipe.")


def command(package: str) -> TyperCommand:
    """The command of the recipe in this package."""
    package = package.replace("-", "_")
    settings = importlib.import_module(f"{package}.settings").Settings

    def train(out: Path, preset: str | None, config: Path | None, **flags: Any) -> None:
        given = {name: value for name, value in flags.items() if value is not None}
        chosen = settings.combine(preset, config, **given)
        with resumable(out):
            from hpkern.recipes.runner.folder import check_free, earlier_settings

            if earlier := earlier_settings(out, chosen):
                chosen = settings.combine(preset, config, earlier=earlier, **given)
            check_free(out, chosen)  # before the data are read
            importlib.import_module(f"{package}.train").train(chosen, out)

    presets = "|".join(settings.presets)
    parameters = [
        _flag("out", Path, ..., help="The run folder. An unfinished run in it resumes."),
        _flag("preset", str, None, help=_presets_help(settings), metavar=presets),
        _flag("config", Path, None, help="A YAML file of settings, which flags override."),
        *(_setting_flag(settings, name) for name in settings.model_fields),
    ]
    train.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    train.__annotations__ = {each.name: each.annotation for each in parameters}
    single = typer.Typer(add_completion=False)
    single.command(settings.recipe, help=settings.__doc__)(train)
    return typing.cast(TyperCommand, typer.main.get_command(single))


def _presets_help(settings: "type[RecipeSettings]") -> str:
    """Each preset as the flags that it stands for."""
    defaults, lines = settings.combine(), []
    for preset in settings.presets:
        changed = [each for each in settings.combine(preset) if each not in defaults]
        lines.append(f"{preset}: {' '.join(_as_flag(*each) for each in changed)}")
    return "\n\n".join(["A set of defaults.", *lines, "Flags override them."])


def _as_flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {_as_text(value)}"


def _as_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _flag(name: str, kind: Any, default: Any, *names: str, **option: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is ... else default,
        annotation=Annotated[kind, typer.Option(*names, **option)],
    )


def _setting_flag(settings: "type[RecipeSettings]", name: str) -> inspect.Parameter:
    """A flag passes its text on, or None if absent. The settings convert, check and fill it in."""
    field = settings.model_fields[name]
    types = settings.types_of(name)
    default = None if field.is_required() else field.default
    option: dict[str, Any] = {
        "help": " ".join((field.description or "").split()),
        "show_default": default is not None and _as_text(default),
        "rich_help_panel": "Machine" if name in settings.machine else "Settings",
    }
    if bool in types:
        return _flag(name, bool | None, None, **option)
    if choices := [str(each) for each in types if not isinstance(each, type)]:
        option["help"] += f" Choices: {', '.join(choices)}."
    metavar = "choice" if choices else types[-1].__name__.lower()
    kind, more = (list[str], ",...") if tuple in types else (str, "")
    flag = f"--{name.replace('_', '-')}"
    return _flag(name, kind | None, None, flag, metavar=f"<{metavar}{more}>", **option)
