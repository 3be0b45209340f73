"""The groups' CPU kernels, on each instruction set, against the reference."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import hpkern
from hpkern.stain import GROUPS, augmentation
from tests.conftest import CPU_BACKENDS
from tests.stain.images import seeded

pytestmark = pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)

ORDERS = st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2), (2, 1, 0, 3)])
LENGTHS = st.sampled_from([1, 2, 3, 7, 16, 33])
TOLERANCES = {torch.uint8: 1, torch.float32: 2e-4, torch.float16: 1e-3, torch.bfloat16: 4e-3}


def laid_out(values, order, step):
    shape = (*values.shape[:3], values.shape[3] * step)
    return torch.empty_permuted(shape, order, dtype=values.dtype)[..., ::step].copy_(values)


def both_ways(name, *inputs):
    with hpkern.use_backend("reference"):
        expected = seeded(augmentation(name), *inputs)
    return seeded(augmentation(name), *inputs), expected


@given(
    name=st.sampled_from(GROUPS[1:]),
    dtype=st.sampled_from(list(TOLERANCES)),
    size=st.tuples(LENGTHS, LENGTHS),
    order=ORDERS,
    step=st.integers(1, 2),
    single=st.booleans(),
)
@example("bc", torch.uint8, (130, 259), (0, 2, 3, 1), 1, True)  # several bands and tiles
@example("morphology", torch.float32, (259, 20), (0, 1, 2, 3), 1, False)
def test_warping_matches(backend, name, dtype, size, order, step, single):
    torch.manual_seed(0)
    values = torch.rand(3, 3, *size)
    values = 256 * values if dtype == torch.uint8 else 1.2 * values - 0.1
    images = laid_out(values.to(dtype), order, step)
    masks = torch.arange(images[:, 0].numel()).view(3, *size)
    inputs = (images[0], masks[0]) if single else (images, masks)
    (result, moved), (expected, wanted) = both_ways(name, *inputs)
    assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
    assert (result.float() - expected.float()).abs().max() <= TOLERANCES[dtype]
    assert (moved != wanted).sum() <= 1 + moved.numel() // 2000  # halfway between two pixels


@given(
    dtype=st.sampled_from(["bool", "int8", "uint16", "int16", "float32", "uint64", "float64"]),
    channels=st.integers(1, 4),
    size=st.tuples(LENGTHS, LENGTHS),
    order=ORDERS,
    step=st.integers(1, 2),
)
@example("uint8", 3, (130, 130), (0, 2, 3, 1), 1)
@example("int16", 3, (7, 7), (0, 2, 3, 1), 1)
@example("float32", 3, (33, 7), (0, 2, 3, 1), 2)
def test_reorienting_copies_every_bit(backend, dtype, channels, size, order, step):
    shape = (12, channels, size[0], size[1] * np.dtype(dtype).itemsize)
    bits = np.random.default_rng(0).integers(2 if dtype == "bool" else 256, size=shape, dtype="u1")
    masks = laid_out(torch.from_numpy(bits.view(dtype)), order, step)
    images = torch.zeros(12, 3, *size)
    for sample in {"image": images, "mask": masks}, {"image": images[0], "mask": masks[0]}:
        result, expected = (each["mask"].numpy() for each in both_ways("basic", sample))
        assert result.shape == expected.shape and result.tobytes() == expected.tobytes()


def test_the_threads_change_nothing(backend, monkeypatch):
    images, results = torch.rand(2, 3, 200, 200), []
    for threads in 1, 3:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(seeded(augmentation("bc"), images))
    assert torch.equal(*results)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64])
def test_a_copy_takes_types_that_no_kernel_computes_in(backend, dtype):
    result, expected = both_ways(
        "basic", torch.zeros(9, 3, 5, 5), torch.randn(9, 5, 5, dtype=dtype)
    )
    assert torch.equal(result[1], expected[1])
