import pytest

import hpkern


@pytest.fixture(autouse=True)
def kernels_for_small_inputs_too():
    with hpkern.use_backend("cpu"):
        yield
