"""What a back end supplies."""

from typing import Any

from hpkern._runtime.backends import Kernels

KERNELS = Kernels[Any]("cam", ("cpu", "cuda", "triton"))
