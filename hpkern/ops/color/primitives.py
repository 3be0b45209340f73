"""What a back end supplies."""

from typing import Any

from hpkern._runtime.backends import Kernels

KERNELS = Kernels[Any]("color", ("cpu", "cuda", "triton"))
