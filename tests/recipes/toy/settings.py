from typing import ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from hpkern.recipes.settings import Distinct, Presets, RecipeSettings


class Settings(RecipeSettings):
    """Fit a line."""

    recipe: ClassVar[str] = "toy"
    presets: ClassVar[Presets] = {"quick": {"steps": 6, "rate": 0.2}}
    arms: Distinct[Literal["a", "b"]] = ("a", "b")
    """The networks to compare."""
    steps: PositiveInt = 12
    batch_size: PositiveInt = 4
    rate: PositiveFloat = 0.1
    dropout: bool = True
