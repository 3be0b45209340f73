"""Anybody may call torch.ops.hpkern, so no argument may take a kernel out of bounds."""

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from hpkern.check.cases import CASES

OPERATORS = """
    bpca_pool bpca_pool_backward bpca_project bpca_update bpca_expand bpca_expand_backward
    hed_jitter hed_jitter_backward hsv_jitter log_affine cam_weighted_sum cam_maps cam_overlays
    norm_forward norm_apply norm_backward loss_class_sums loss_backward
    separate_stains combine_stains rgb_to_lab lab_affine gamut_weights gamut_counts gamut_blend
    look_up replace_colours
    augment_reorient augment_warp augment_degrade
    warp warp_nearest warp_backward compose_fields compose_fields_backward gaussian_smooth
    ncc_sums ncc_sums_backward joint_histogram joint_histogram_backward
    resize_argmax
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def calls():
    """The first call of each operator that the cases make."""
    found = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, arguments=(), options=None):
            if operator.namespace == "hpkern":
                found.setdefault(operator.overloadpacket.__name__, (operator, arguments))
            return operator(*arguments, **options or {})

    with Record():
        for case in CASES:
            case.evaluate(case.inputs("cpu"))
    return pytree.tree_map_only(torch.Tensor, torch.detach, found)


def tensor_positions(arguments):
    return [index for index, each in enumerate(arguments) if isinstance(each, torch.Tensor)]


def call_with(operator, arguments, index, value):
    return operator(*arguments[:index], value, *arguments[index + 1 :])


@pytest.mark.parametrize("name", OPERATORS)
def test_tensors_of_another_shape_or_type_are_refused(name, calls):
    operator, arguments = calls[name]
    for index in tensor_positions(arguments):
        tensor = arguments[index]
        misfits = [tensor.new_zeros(2, 1, 1, 1, 1, 1, 2), tensor.new_zeros(0)]
        if name.startswith("bpca"):
            misfits += [tensor.to(torch.int32)]
        for misfit in misfits:
            with pytest.raises((ValueError, TypeError, RuntimeError)):
                call_with(operator, arguments, index, misfit)


@pytest.mark.parametrize("name", [each for each in OPERATORS if each != "bpca_update"])
def test_tensors_may_have_any_strides(name, calls):
    operator, arguments = calls[name]
    expected = operator(*arguments)
    for index in tensor_positions(arguments):
        spread = torch.stack([arguments[index]] * 2, -1)[..., 0]
        torch.testing.assert_close(call_with(operator, arguments, index, spread), expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_fake_allocates_what_the_operator_returns(name, calls):
    torch.library.opcheck(*calls[name], test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("bpca_pool", 1, [2, 2], "window must be 3 integers"),
        ("bpca_pool", 1, [2, 0, 2], "kernel_size .* at least 1"),
        ("bpca_pool", 1, [3, 2, 2, 1] * 3 + [0], "padding must be at most half"),
        ("bpca_expand", 3, [2, 3, 0, 1] * 3 + [2], "averaged must have no gaps"),
        ("bpca_pool", 3, 9, "n_components .* got 9"),
        ("bpca_project", 2, torch.ones(1, 1, 4), r"components must be \(1, 1, 8\) .* \(1, 1, 4\)"),
        ("bpca_project", 1, torch.ones(1, 8).double(), "mean must be .*float32, got .*float64"),
        ("bpca_expand", 4, [60, 8, 24], r"y must be \(2, 8, 30, 4, 12\)"),
        ("cam_overlays", 4, torch.zeros(2, 3, dtype=torch.uint8), r"must be \(256, 3\)"),
    ],
)
def test_the_error_names_the_argument(name, index, value, message, calls):
    with pytest.raises(ValueError, match=message):
        call_with(*calls[name], index, value)
