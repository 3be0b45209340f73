"""Hand-written CPU, Triton and CUDA kernels for medical imaging in PyTorch."""

import pkgutil

import lazy_loader

# In a checkout this folder hides an installed wheel, which is where the extensions are.
__path__ = pkgutil.extend_path(__path__, __name__)

__version__ = "0.4.0"

# Public names are listed in __init__.pyi and imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
