"""`resize_argmax` on bad input, and under PyTorch's own checks and compilers."""

import numpy as np
import pytest
import torch

from hpkern import functional as HF
from hpkern.bench import meters
from hpkern.ops.resize import reference

SCORES = torch.zeros(1, 3, 4, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SCORES.long(), (8, 8)), "got torch.int64"),
        ((SCORES.numpy(), (8, 8)), "got ndarray"),
        ((SCORES[0], (8, 8)), r"got \(3, 4, 5\)"),
        ((SCORES[:, :0], (8, 8)), r"got \(1, 0, 4, 5\)"),
        ((SCORES, 8), "size must be 2 integers"),
        ((SCORES, (8, 8, 8)), "size must be 2 integers"),
        ((SCORES, (8, 0)), "size must be 2 integers"),
        ((SCORES, (8, 7.5)), "size must be 2 integers"),
        ((SCORES, (8, 1 << 40)), "size must be 2 integers"),
        ((SCORES, (8, 8), torch.float32), "dtype must be"),
        ((torch.zeros(1, 257, 1, 1), (8, 8), torch.uint8), "cannot hold the labels of 257"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        HF.resize_argmax(*arguments)


@pytest.mark.parametrize(("depth", "message"), [(3, "more slices"), (5, "4 slices, but .* is 5")])
def test_slabs_must_add_up_to_the_depth(depth, message):
    with pytest.raises(ValueError, match=message):
        list(HF.resize_argmax_slabs(SCORES.split(2, 2), depth, (8, 8)))


@pytest.mark.parametrize(("depth", "out_depth"), [(7, 3), (7, 7), (5, 15), (6, 11)])
def test_the_operator_takes_just_the_labels_whose_taps_are_in_the_slab(depth, out_depth):
    lower, upper, _ = reference.taps(torch.arange(out_depth), depth, out_depth, torch.float32)
    for start in range(depth - 1):
        for output in range(out_depth):
            slab = [start, depth, output, output + 1]
            arguments = SCORES[:, :, :2], [out_depth, 5], slab, torch.int64, "auto"
            if start <= lower[output] and upper[output] < start + 2:
                assert torch.ops.hpkern.resize_argmax(*arguments).shape == (1, 1, 5)
            else:
                with pytest.raises(ValueError, match="need more than"):
                    torch.ops.hpkern.resize_argmax(*arguments)


def test_empty_batches_meta_tensors_gradients_and_numpy_sizes():
    assert HF.resize_argmax(SCORES[:0], (8, 9)).shape == (0, 8, 9)
    assert HF.resize_argmax(SCORES.to("meta"), (8, 9)).shape == (1, 8, 9)
    assert HF.resize_argmax(SCORES.clone().requires_grad_(), np.array([8, 9])).shape == (1, 8, 9)


def test_allocates_little_more_than_the_labels():
    scores = torch.randn(1, 50, 8, 8, 8)
    peak = meters.peak_bytes(
        lambda: HF.resize_argmax(scores, (32,) * 3, torch.uint8), scores.device
    )
    assert 32**3 <= peak < 1.5 * 32**3  # the resized scores would be 200 times the labels


def test_compiles_to_one_graph_and_exports_as_standard_operators():
    class Labels(torch.nn.Module):
        def forward(self, scores):
            return HF.resize_argmax(scores, (2 * scores.shape[2], 9))

    compiled = torch.compile(Labels(), backend="aot_eager", fullgraph=True, dynamic=True)
    for scores in torch.randn(2, 3, 4, 5), torch.randn(2, 3, 7, 6):
        assert torch.equal(compiled(scores), Labels()(scores))
    program = torch.export.export(Labels(), (scores,))
    assert "torch.ops.hpkern" not in program.graph_module.code
    assert torch.equal(program.module()(scores), Labels()(scores))
