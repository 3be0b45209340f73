"""The interpreter hides type errors and spills, so the kernels also go through the compiler."""

import pytest

from tests.commands import python


@pytest.mark.native
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles_and_tuned_ones_do_not_spill(architecture):
    done = python("-m", "tests.contract.compile_triton", "--arch", architecture)
    assert done.returncode == 0, done.stdout + done.stderr
