"""`resize_argmax` beside `F.interpolate` and `argmax`, and its slabs beside the whole call."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hpkern
from hpkern import functional as HF
from hpkern.bench.resize import interpolate
from hpkern.check.resize import smooth_scores
from hpkern.ops.resize.primitives import KERNELS
from tests.conftest import on_backends_of

each_backend = on_backends_of(KERNELS)
each_layout = pytest.mark.parametrize("channels_last", [False, True])


@st.composite
def problems(draw):
    """Scores and a size, small enough for Triton's interpreter."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    axes = [st.integers(1, 7), st.integers(1, 3), st.integers(1, 37)]
    if draw(st.booleans()):
        del axes[1]
    shape = draw(st.tuples(st.integers(1, 2), st.integers(1, 10), *axes))
    blob, channels_last = draw(st.sampled_from([1, 16])), draw(st.booleans())
    dtype = draw(st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]))
    scores = smooth_scores(*shape, blob=blob, channels_last=channels_last)
    return scores.to(dtype), draw(st.tuples(*axes))


def assert_best_up_to_ties(labels, scores, size):
    resized = interpolate(scores.cpu().double(), size)
    chosen = resized.gather(1, labels.cpu().long().unsqueeze(1)).squeeze(1)
    torch.testing.assert_close(chosen, resized.amax(1), rtol=0, atol=1e-6)


@each_backend
@given(problems())
def test_labels_are_those_of_interpolate_and_argmax(device, problem):
    scores, size = problem
    assert_best_up_to_ties(HF.resize_argmax(scores.to(device), size), scores, size)


@given(problems())
def test_so_are_the_references(problem):
    assert_best_up_to_ties(hpkern.reference.resize_argmax(*problem), *problem)


@each_backend
@settings(max_examples=10)
@given(problems(), st.integers(1, 4))
def test_slabs_give_exactly_the_labels_of_the_whole(device, problem, thickness):
    scores, size = problem
    scores = (3 * scores.to(device)).round() / 3  # with many ties

    def slabs():
        buffer = torch.empty_like(scores)
        for slab in scores.split(thickness, 2):
            yield buffer.fill_(math.nan)[:, :, : slab.shape[2]].copy_(slab)

    for backend in None, "reference":
        pieces = HF.resize_argmax_slabs(slabs(), scores.shape[2], size, backend=backend)
        whole = HF.resize_argmax(scores, size, backend=backend)
        assert torch.equal(torch.cat(list(pieces), 1), whole)


def test_each_slab_gives_all_the_labels_that_it_decides():
    pieces = HF.resize_argmax_slabs(torch.randn(1, 2, 6, 4).split(2, 2), 6, (12, 4))
    assert [each.shape[1] for each in pieces] == [3, 4, 5]


@each_backend
@each_layout
@pytest.mark.parametrize("size", [(6, 18), (9, 27), (3, 9), (1, 3)])
def test_ties_nan_and_infinities_go_as_in_argmax(device, channels_last, size):
    scores = smooth_scores(4, 11, 3, 9, channels_last=channels_last)
    scores[:] = scores[:, :, :1, :1].round()  # ties stay ties if a class's scores are all equal
    for value in math.nan, math.inf, -math.inf:
        scores[torch.rand(scores.shape) < 0.03] = value
    scores[0, :, 1] = -math.inf
    scores[1, 9], scores[1, 2] = math.nan, math.nan
    expected = hpkern.reference.resize_argmax(scores, size)
    assert torch.equal(HF.resize_argmax(scores.to(device), size).cpu(), expected)
    if size == scores.shape[2:]:
        assert torch.equal(expected, scores.argmax(1))


@each_backend
def test_a_nan_wins_wherever_it_has_weight(device):
    scores = torch.randn(1, 3, 6, 6)
    scores[0, 1, 3, 2] = math.nan
    labels = HF.resize_argmax(scores.to(device), (12, 12)).cpu()
    assert torch.equal(labels, interpolate(scores, (12, 12)).argmax(1))
    assert (labels[0, 5:9, 3:7] == 1).all()


@each_backend
def test_a_class_of_minus_infinity_never_wins(device):
    """`interpolate` makes it NaN at the edges, by a weight of 0."""
    scores = torch.randn(1, 3, 4, 5, device=device)
    scores[:, 2] = -math.inf
    assert torch.equal(HF.resize_argmax(scores, (12, 9)), HF.resize_argmax(scores[:, :2], (12, 9)))


@each_backend
@each_layout
def test_hundreds_of_classes(device, channels_last):
    scores = smooth_scores(1, 300, 3, 5, blob=1, channels_last=channels_last)
    scores[:, 256:] += 1
    labels = HF.resize_argmax(scores.to(device), (4, 7), torch.int16)
    assert labels.dtype == torch.int16 and labels.max() > 255
    assert_best_up_to_ties(labels, scores, (4, 7))


@each_backend
def test_a_large_factor_and_any_strides(device):
    scores = torch.randn(9, 2, 3, 2, 2, device=device).permute(4, 2, 1, 3, 0)[..., ::2]
    assert_best_up_to_ties(HF.resize_argmax(scores, (21, 19, 2)), scores, (21, 19, 2))


def test_threads_do_not_change_the_labels():
    scores, threads, found = smooth_scores(2, 5, 20, 30, 40), torch.get_num_threads(), []
    for count in 1, 3:
        torch.set_num_threads(count)
        found.append(HF.resize_argmax(scores, (31, 45, 70)))
    torch.set_num_threads(threads)
    assert torch.equal(*found)
    assert_best_up_to_ties(found[0], scores, (31, 45, 70))
