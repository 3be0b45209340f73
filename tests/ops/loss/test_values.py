"""The loss's values and gradients, against MONAI's and nnU-Net's."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import hpkern
from hpkern import functional as HF
from hpkern.check.case import error
from hpkern.check.norm import features
from hpkern.ops.loss.primitives import KERNELS
from tests.commands import python
from tests.conftest import backend_params, on_backends_of

each_backend = on_backends_of(KERNELS)
each_layout = pytest.mark.parametrize("channels_last", [False, True])
kernels_and_reference = pytest.mark.parametrize("name", ["cpu", "reference"])
SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=3)


def problem(*shape, device="cpu", **options):
    labels = torch.randint(max(shape[1], 2), (shape[0], 1, *shape[2:]))
    return features(*shape, **options).to(device), labels.to(device)


def with_gradient(loss, logits, labels):
    value = loss(logits, labels)
    return value, torch.autograd.grad(value, logits)[0]


def in_float64(loss, logits, labels):
    with hpkern.use_backend("reference"):
        return with_gradient(loss, logits.cpu().double(), labels.cpu())


def monai_loss(classes, **options):
    losses = pytest.importorskip("monai.losses")
    if classes == 1:  # MONAI would warn that it ignores `include_background`
        return losses.DiceCELoss(sigmoid=True, **options | {"include_background": True})
    return losses.DiceCELoss(to_onehot_y=True, softmax=True, **options)


@kernels_and_reference
@given(
    classes=st.sampled_from([1, 2, 3, 8, 9, 118]),
    sizes=SIZES,
    channels_last=st.booleans(),
    weighted=st.booleans(),
    options=st.fixed_dictionaries(
        dict.fromkeys(["include_background", "batch", "squared_pred", "jaccard"], st.booleans())
        | dict.fromkeys(["lambda_dice", "lambda_ce"], st.sampled_from([1.0, 0.3, 0.0]))
        | dict.fromkeys(["smooth_nr", "smooth_dr"], st.sampled_from([1e-5, 1.0]))
    ),
)
def test_equals_monai(name, classes, sizes, channels_last, weighted, options):
    options["weight"] = 0.1 + torch.rand(classes, dtype=torch.float64) if weighted else None
    theirs = monai_loss(classes, **options)
    logits, labels = problem(2, classes, *sizes, dtype=torch.float64, channels_last=channels_last)
    inputs = logits, labels.double()
    with hpkern.use_backend(name):
        actual = with_gradient(hpkern.DiceCELoss(**options), *inputs)
    assert_close(actual, with_gradient(theirs, *inputs), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("classes", [1, 2, 5])
def test_weights_without_background_equal_monai(classes):
    options = {"include_background": False, "weight": 2 + torch.rand(classes)}
    theirs = monai_loss(classes, **options)
    inputs = problem(2, classes, 6, 7)
    assert_close(
        with_gradient(hpkern.DiceCELoss(**options), *inputs), with_gradient(theirs, *inputs)
    )


def nnunet_loss(batch, smooth=1e-5, ignore=None, ddp=False, weight=None, **term_weights):
    compound = pytest.importorskip("nnunetv2.training.loss.compound_losses")
    dice = pytest.importorskip("nnunetv2.training.loss.dice")
    return compound.DC_and_CE_loss(
        {"batch_dice": batch, "smooth": smooth, "do_bg": False, "ddp": ddp},
        {"weight": weight},
        ignore_label=ignore,
        dice_class=dice.MemoryEfficientSoftDiceLoss,
        **term_weights,
    )


@kernels_and_reference
@given(
    classes=st.integers(2, 20),
    sizes=SIZES,
    batch=st.booleans(),
    smooth=st.sampled_from([1e-5, 0.0]),
    ignored_share=st.sampled_from([0.0, 0.3, 1.0]),
    weighted=st.booleans(),
)
def test_equals_nnunet(name, classes, sizes, batch, smooth, ignored_share, weighted):
    logits, labels = problem(2, classes, *sizes)
    labels = labels.short().masked_fill(torch.rand(labels.shape) < ignored_share, classes)
    weight = 0.1 + torch.rand(classes) if weighted else None
    theirs = nnunet_loss(batch, smooth, classes, weight=weight, weight_ce=0.5, weight_dice=2)
    ours = hpkern.DiceCELoss(
        False, batch, classes, ce_weight=weight, lambda_ce=0.5, lambda_dice=2, smooth_nr=smooth,
        smooth_dr=smooth, negative_dice=True,
    )  # fmt: skip
    with hpkern.use_backend(name):
        actual = with_gradient(ours, logits, labels)
    assert_close(actual, with_gradient(theirs, logits, labels))


@each_backend
@pytest.mark.parametrize(
    ("dtype", "ignore_index"),
    [
        (torch.bool, -100),
        (torch.uint8, 255),
        (torch.int8, -1),
        (torch.int16, -1),
        (torch.uint16, 65535),
        (torch.int32, 1),
        (torch.uint32, 2**32 - 1),
        (torch.int64, 2**40),
        (torch.uint64, 3),
        (torch.float16, 255),
        (torch.bfloat16, -1),
        (torch.float32, -100),
        (torch.float32, 2**32 - 1),
        (torch.float64, 0),
    ],
    ids=str,
)
def test_labels_of_any_type(dtype, ignore_index, device):
    logits, labels = problem(2, 3, 5, 7, device=device)
    labels = labels % 2 if dtype == torch.bool else labels.masked_fill(labels == 1, ignore_index)
    loss = hpkern.DiceCELoss(ignore_index=ignore_index)
    actual = with_gradient(loss, logits, labels[:, 0].to(dtype))
    assert max(map(error, actual, in_float64(loss, logits, labels))) < 1e-6


OUT_OF_RANGE = [
    (torch.int64, 3, None),
    (torch.int64, -1, None),
    (torch.int64, 2**32 + 1, 255),
    (torch.int32, 7, 2**32 + 7),
    (torch.int16, -1, 65535),
    (torch.uint8, 156, -100),
    (torch.float32, 1.5, None),
    (torch.float32, -0.5, 0),
    (torch.float32, math.nan, 255),
    (torch.float64, math.inf, None),
]


@each_backend
@pytest.mark.parametrize(("dtype", "label", "ignore_index"), OUT_OF_RANGE, ids=str)
def test_a_label_out_of_range_raises(dtype, label, ignore_index, device):
    if device != "cpu":
        pytest.skip("a device-side assertion would end this process's use of the GPU")
    for place in 0, 34:  # in a whole vector, and in the remainder
        logits, labels = problem(2, 3, 35)
        labels = labels.to(dtype)
        labels[1, 0, place] = label
        for name in None, "reference":
            with pytest.raises(ValueError, match=f"whole numbers from 0 to 2.* got {label}$"):
                HF.dice_ce_loss(logits, labels, ignore_index=ignore_index, backend=name)


@pytest.mark.gpu
def test_a_label_out_of_range_fails_on_a_gpu():
    done = python(
        "-c",
        "import torch, hpkern; x = torch.ones(1, 3, 9, device='cuda');"
        "hpkern.DiceCELoss()(x, 3 * x[:, :1]).item()",
    )
    assert done.returncode != 0
    assert "device-side assert" in done.stderr


@each_backend
@each_layout
def test_slices_and_other_strides(channels_last, device):
    logits, labels = problem(2, 13, 6, 9, channels_last=channels_last, device=device)
    loss, labels = hpkern.DiceCELoss(), labels % 4
    assert with_gradient(loss, logits, labels)[1].stride() == logits.stride()
    for inputs in (logits[:, 2:], labels), (logits[:, ::3, 1:].mT, labels[:, :, 1:].mT):
        assert max(map(error, with_gradient(loss, *inputs), in_float64(loss, *inputs))) < 1e-6


@each_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
def test_extreme_logits(device):
    logits, labels = problem(2, 4, 50)
    logits, labels = logits.detach() * 300 + 1e4, labels % 3
    logits[:, 3] = -math.inf
    loss, inputs = hpkern.DiceCELoss(), (logits.to(device).requires_grad_(), labels.to(device))
    assert max(map(error, with_gradient(loss, *inputs), in_float64(loss, *inputs))) < 1e-6
    for poison in math.nan, math.inf:  # A gradient scaler looks for these to skip a step.
        logits.detach()[1, 1, 49] = poison
        value, grad = with_gradient(loss, logits.detach().to(device).requires_grad_(), inputs[1])
        assert value.isnan() and grad[1, :, 49].isnan().all()


@each_backend
def test_a_confident_prediction_keeps_its_small_loss(device):
    labels = torch.randint(3, (1, 1000), device=device)
    logits = 8 * F.one_hot(labels).mT.float() + torch.randn(1, 3, 1000, device=device)
    exact = F.cross_entropy(logits.double(), labels)
    assert error(HF.dice_ce_loss(logits, labels, lambda_dice=0), exact) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@kernels_and_reference
def test_autocast_changes_nothing(name, dtype):
    inputs, loss = problem(2, 3, 5, 7, dtype=dtype), hpkern.DiceCELoss()
    with hpkern.use_backend(name):
        expected = with_gradient(loss, *inputs)
        with torch.autocast("cpu", dtype):
            assert_close(with_gradient(loss, *inputs), expected, rtol=0, atol=0)
    assert [each.dtype for each in expected] == [torch.float32, dtype]


@each_layout
def test_the_bits_do_not_depend_on_the_threads(channels_last):
    inputs = problem(2, 5, 101, 201, dtype=torch.float64, channels_last=channels_last)
    results, before = [], torch.get_num_threads()
    try:
        for threads in 1, 2, 3:
            torch.set_num_threads(threads)
            results.append(with_gradient(hpkern.DiceCELoss(), *inputs))
    finally:
        torch.set_num_threads(before)
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("backend", backend_params(["triton"])[-1:], indirect=True)
def test_triton_programs_that_take_several_tiles(device, monkeypatch):
    """They are meant for volumes that are too large for the interpreter."""
    monkeypatch.setattr("hpkern.ops.loss.triton._MIN_PROGRAMS", 5)
    loss, inputs = hpkern.DiceCELoss(), problem(2, 300, 5, 9, device=device)
    assert max(map(error, with_gradient(loss, *inputs), in_float64(loss, *inputs))) < 1e-6


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"logits": torch.ones(2, 3)}, ValueError, r"1 to 3 spatial axes, got \(2, 3\)"),
        ({"logits": torch.ones(2, 3, 4).long()}, TypeError, "got torch.int64"),
        ({"labels": torch.ones(2, 3, 4)}, ValueError, r"as \(2, 1, 4\) or \(2, 4\), got \(2, 3, 4"),
        ({"labels": torch.ones(2, 4, device="meta")}, RuntimeError, "one device"),
        ({"ignore_index": 2.5}, TypeError, "ignore_index must be an integer or None, got 2.5"),
        ({"weight": torch.ones(2)}, ValueError, r"weight must be \(3,\)"),
        ({"ce_weight": torch.ones(4)}, ValueError, r"ce_weight must be \(3,\)"),
    ],
)
def test_bad_arguments(change, kind, message):
    with pytest.raises(kind, match=message):
        HF.dice_ce_loss(**{"logits": torch.ones(2, 3, 4), "labels": torch.ones(2, 4)} | change)


@pytest.mark.parametrize("option", [{"weight": [1, -1]}, {"lambda_ce": -1}, {"smooth_dr": -1e-5}])
def test_negative_options_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be 0 or more"):
        hpkern.DiceCELoss(**option)
