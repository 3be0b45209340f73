"""Write the folder of the installed version: `python -m tests.released.store`."""

import torch

import hpkern
from tests.released import ROOT, modules, runs

if __name__ == "__main__":
    release = ROOT / hpkern.__version__
    release.mkdir()
    (release / "torch-version").write_text(f"{torch.__version__}\n")
    modules.store(release)
    runs.store(release)
