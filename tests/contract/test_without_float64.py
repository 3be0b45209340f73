"""Apple's GPUs have no float64, and run the references. Here the CPU plays such a device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import hpkern
from hpkern import stain
from hpkern._runtime import dtypes
from hpkern.bench.normalizers import template, tissue
from hpkern.check.bpca import smooth
from hpkern.check.case import error
from hpkern.check.cases import CASES


class RefusingFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for each in tree_leaves((args, kwargs, result)):
            assert getattr(each, "dtype", None) != torch.float64, f"{function} needs float64"
        return result


def usual_and_without_float64(call):
    with hpkern.use_backend("reference"), pytest.MonkeyPatch.context() as patch:
        torch.manual_seed(0)
        usual = call()
        patch.setattr(dtypes, "_DEVICES_WITHOUT_FLOAT64", ("cpu",))
        torch.manual_seed(0)
        with RefusingFloat64():
            return zip(tree_leaves(usual), tree_leaves(call()), strict=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_reference(case):
    inputs = [each.float() if each.is_floating_point() else each for each in case.inputs("cpu")]
    for usual, found in usual_and_without_float64(lambda: case.evaluate(inputs)):
        assert error(found, usual) <= 1e-4


@pytest.mark.parametrize(
    "make",
    [
        *(stain.Grayscale, stain.Macenko, stain.Vahadane, stain.Reinhard, stain.LUT),
        *(stain.HEDJitter, stain.HSVJitter),
        *stain.GROUPS,
    ],
)
def test_each_transform(make):
    transform = stain.augmentation(make) if isinstance(make, str) else make()
    if isinstance(transform, stain.Normalizer):
        transform.fit(template())
    images = tissue((2, 40, 40)) / 255
    for usual, found in usual_and_without_float64(lambda: transform(images)):
        assert error(found, usual) <= 1e-4


def test_running_statistics_under_checkpointing():
    x = smooth(2, 3, 4, 6, 8)

    def train():
        layer = hpkern.BPCAPool3d(track_running_stats=True).half()
        y = sum(checkpoint(layer, each, use_reentrant=False) for each in (x, x.sin()))
        return y, torch.autograd.grad(y.square().sum(), x), layer.running_cov

    for usual, found in usual_and_without_float64(train):
        assert error(found, usual) <= 1e-4


def test_running_statistics_move_to_such_a_device(monkeypatch):
    monkeypatch.setattr(dtypes, "_DEVICES_WITHOUT_FLOAT64", ("meta",))
    layer = hpkern.BPCAPool3d(track_running_stats=True).to("meta")
    assert layer.running_cov.dtype == torch.float32
    assert layer.to_empty(device="cpu").running_cov.dtype == torch.float64
