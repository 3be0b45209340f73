import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from hpkern import reference
from hpkern.functional import cam

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "tokens": lambda x: (
        F.pad(x.flatten(2).mT, (0, 0, 1, 0)).contiguous()[:, 1:].mT.unflatten(2, x.shape[2:])
    ),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.mT.contiguous().mT,
}
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def assert_exact(features, weights, *options, tolerance=1e-5):
    actual, blank = cam(features, weights, *options, return_blank=True)
    exact, exact_blank = reference.cam(
        features.double(), weights.double(), *options, return_blank=True
    )
    assert actual.dtype == (torch.float64 if features.dtype == torch.float64 else torch.float32)
    assert actual.is_contiguous()
    assert torch.equal(blank, exact_blank)
    assert (actual - exact).abs().max() <= tolerance * max(1, exact.abs().max())


def single(values, *options, **keywords):
    """`cam` of raw maps (N, *positions)."""
    return cam(values[:, None], values.new_ones(1, 1), *options, **keywords)


@pytest.mark.parametrize(
    ("source", "size"), [((7, 7), (224, 224)), ((9, 4), (5, 11)), ((3, 4, 5), (7, 4, 2))]
)
def test_reference_is_the_textbook_formula(source, size):
    features, weights = torch.randn(2, 6, *source).double(), torch.randn(3, 6).double()
    maps = torch.einsum("kc,nc...->nk...", weights, features).relu()
    maps = F.interpolate(maps, size, mode=("bilinear", "trilinear")[len(size) - 2]).flatten(2)
    low, high = maps.aminmax(dim=2, keepdim=True)
    expected = ((maps - low) / (high - low)).unflatten(2, size)
    torch.testing.assert_close(reference.cam(features, weights, size), expected)


@st.composite
def calls(draw):
    axes = draw(st.integers(2, 3))
    source = draw(st.tuples(*[st.integers(1, 6)] * axes))
    size = draw(st.none() | st.tuples(*[st.integers(1, 9)] * (axes - 1), st.integers(1, 40)))
    n, k, c = draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 5])), draw(st.integers(1, 40))
    weights = draw(st.sampled_from([(k, c), (n, k, c), (n, k, c, *source)]))
    return (n, c, *source), weights, size, draw(st.booleans()), draw(st.booleans())


@given(calls(), st.sampled_from(list(LAYOUTS)), st.sampled_from(DTYPES), st.sampled_from(DTYPES))
def test_any_call_matches_float64(device, call, layout, dtype, weight_dtype):
    torch.manual_seed(0)
    features = LAYOUTS[layout](torch.randn(call[0], device=device).to(dtype))
    assert_exact(features, torch.randn(call[1], device=device).to(weight_dtype), *call[2:])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_layout_type_and_kind_of_weights(device, layout, dtype):
    features = LAYOUTS[layout](torch.randn(1, 43, 5, 7, device=device).to(dtype))
    per_element = LAYOUTS[layout](torch.randn(2, 43, 5, 7, device=device).to(dtype))[None]
    transposed = torch.randn(43, 2, device=device).T
    for weights in (transposed, per_element, per_element.contiguous()):
        assert_exact(features, weights, None, False, False)


def test_a_sum_over_2048_channels_is_within_tolerance(device):
    features = torch.randn(1, 2048, 7, 7, device=device).relu()
    assert_exact(features, torch.randn(1, 2048, device=device) / 45, (28, 28), False)


def test_coordinates_are_exact_at_256_to_1000(device):
    features = torch.randn(1, 1, 2, 256, device=device)
    assert_exact(features, torch.ones(1, 1, device=device), (2, 1000), tolerance=1e-6)
    assert_exact(features.mT, torch.ones(1, 1, device=device), (1000, 2), tolerance=1e-6)


@pytest.mark.parametrize("size", [(5, 6), (11, 13), (33, 50), (3, 4), (4, 31)])
def test_each_map_spans_exactly_0_to_1(device, size):
    maps = single(torch.randn(3, 5, 6, device=device), size, relu=False).flatten(1)
    assert maps.amin(1).tolist() == [0] * 3
    assert maps.amax(1).tolist() == [1] * 3


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_min_max_has_no_epsilon(device, scale):
    values = torch.randn(1, 4, 4, device=device)
    torch.testing.assert_close(single(scale * values, 9), single(values, 9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_flat_maps_are_zeros_and_flagged(device, dtype):
    noise = torch.rand(6, 6, device=device)
    lost_in_resizing = torch.ones_like(noise)
    lost_in_resizing[0, 0] = 5
    values = [0 * noise, -noise, 0 * noise + 3, 1000 + 0.001 * noise, lost_in_resizing, noise]
    maps, blank = single(torch.stack(values).to(dtype), 2, return_blank=True)
    assert blank.flatten().tolist() == [True] * 5 + [False]
    assert not maps[:5].any()
    assert maps[5].max() == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("source", [(4, 5), (36, 30)])
def test_a_non_finite_value_stays_in_its_own_map(device, bad, source):
    features = torch.randn(2, 3, *source, device=device)
    weights = torch.randn(2, 2, 3, *source, device=device)
    clean = cam(features, weights, 12)
    weights[1, 0, 1, 2, 2] = bad * features[1, 1, 2, 2].sign()
    for function in (cam, reference.cam):
        maps, blank = function(features, weights, 12, return_blank=True)
        assert maps[1, 0].isnan().all()
        assert not blank.any()
        maps[1, 0] = clean[1, 0]
        torch.testing.assert_close(maps, clean)
    rectified = cam(features, weights, normalize=False)
    expected = [] if bad < 0 else [[1, 0, 2, 2]]
    assert (~rectified.isfinite()).nonzero().tolist() == expected


def test_no_images_or_no_classes_give_empty_maps(device):
    features, weights = torch.randn(2, 3, 4, 4, device=device), torch.randn(5, 3, device=device)
    assert cam(features[:0], weights, 8).shape == (0, 5, 8, 8)
    assert cam(features, weights[:0], relu=False, normalize=False).shape == (2, 0, 4, 4)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_number_of_threads_gives_the_same_maps(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_exact(torch.randn(2, 70, 10, 12, 14), torch.randn(1, 70), (43, 96, 110))
        assert_exact(torch.randn(1, 300, 7, 7), torch.randn(5, 300), (224, 224))
    finally:
        torch.set_num_threads(before)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "classes", "size"),
    [
        ((32, 2048, 7, 7), 4, (224, 224)),
        ((3, 768, 14, 14), 7, (299, 301)),
        ((2, 256, 10, 12, 14), 1, (80, 96, 112)),
        ((1, 16, 64, 70, 66), 2, None),
    ],
)
@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_real_sizes_match_float64(device, shape, classes, size, layout):
    features = LAYOUTS[layout](torch.randn(shape, device=device))
    assert_exact(features, torch.randn(classes, shape[1], device=device), size)


@pytest.mark.gpu
def test_offsets_past_32_bits(device, much_memory):
    if device != "cuda":
        pytest.skip("needs 9 GiB")
    values = torch.randn(2100, 4, 4, device=device)
    assert torch.equal(single(values, 1024)[-1], single(values[-1:], 1024)[0])
