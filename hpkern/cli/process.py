"""The entry point, which sets up a process that does nothing but run one command."""

import atexit
import gc
import os
import sys

from hpkern.cli import app

_APPLYING = ("explain", "register", "segment", "stain")
# Importing MONAI imports whichever of these are installed, which takes over three seconds.
# The rest of SciPy stays, because nibabel reads SPM's .mat files with it.
_OPTIONAL_IN_MONAI = (
    *("matplotlib", "pandas", "skimage", "sklearn", "torchvision"),
    *("scipy.ndimage", "scipy.optimize", "scipy.signal", "scipy.spatial", "scipy.stats"),
)


def main() -> None:
    command = "".join(sys.argv[1:2])
    if command in _APPLYING:
        # Imports make objects that stay, and searching those for garbage takes up to a second.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch's switch for huge pages
    if command == "segment":
        sys.modules.update(dict.fromkeys(_OPTIONAL_IN_MONAI))  # type: ignore[arg-type]
    app(prog_name="hpkern")
