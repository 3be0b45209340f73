"""The layers among other libraries and processes."""

import pickle

import onnx
import onnxruntime
import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from torch.testing import assert_close

import hpkern
from hpkern.check import cam, color
from hpkern.check.bpca import smooth
from tests.ops.bpca.test_operators import Hourglass


def test_weights_load_into_a_bpca_model_but_not_out_of_one():
    plain, bpca = (
        torch.nn.Sequential(torch.nn.Conv3d(1, 2, 1), pool)
        for pool in (torch.nn.MaxPool3d(2), hpkern.BPCAPool3d(2))
    )
    with pytest.raises(RuntimeError, match=r"Unexpected key.*1\.uses_bpca"):
        plain.load_state_dict(bpca.state_dict())
    state = plain.state_dict()
    bpca.to("meta").load_state_dict(state, assign=True)
    assert list(state) == ["0.weight", "0.bias"]
    assert not any(each.is_meta for each in bpca.state_dict().values())


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_onnx_export_of_the_default_mode_names_the_remedy(dynamo, tmp_path):
    model, x = hpkern.BPCAPool3d().eval(), torch.randn(1, 2, 4, 4, 4)
    with pytest.raises(RuntimeError, match="track_running_stats=True"):
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=dynamo, verbose=False)


def test_pickling():
    layer, x = hpkern.BPCAPool3d(3, 2, 1, track_running_stats=True), smooth(1, 3, 6, 7, 8)
    layer(x)
    restored = pickle.loads(pickle.dumps(layer))
    assert repr(restored) == repr(layer)
    assert torch.equal(restored(x), layer(x))


@pytest.mark.parametrize(
    "options", [{}, {"scope": "batch"}, {"track_running_stats": True}], ids=str
)
@pytest.mark.parametrize("is_batch", [False, True])
def test_monai_meta_tensor(options, is_batch):
    x = smooth(2, 3, 4, 7, 8)
    affine = torch.diag(torch.tensor([2.0, 3, 4, 1])).double()
    wrapped = MetaTensor(x, affine=affine)
    if is_batch:
        wrapped = list_data_collate([MetaTensor(each, affine=affine) for each in x])
    y, expected = Hourglass(**options)(wrapped), Hourglass(**options)(x)
    assert isinstance(y, MetaTensor)
    assert torch.equal(y.affine, wrapped.affine)
    assert torch.equal(y.as_tensor(), expected)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize("case", [cam.CASES[0], color.CASES[0]], ids=lambda case: case.name)
def test_the_other_operations_take_meta_tensors_too(case):
    inputs = case.inputs("cpu")
    outputs, _ = case.evaluate([MetaTensor(each.detach()) for each in inputs])
    assert_close([each.as_tensor() for each in outputs], case.evaluate(inputs)[0])


def test_forked_workers():
    volumes, layer = smooth(2, 8, 32, 32, 32).detach(), hpkern.BPCAPool3d()
    expected = layer(volumes)  # starts the parent's threads, which a fork does not inherit
    loader = torch.utils.data.DataLoader(
        volumes, None, num_workers=2, collate_fn=layer, multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(torch.stack(list(loader)), expected)


def frozen(model, x):
    model(x)
    return model.eval(), x


@pytest.mark.parametrize(
    "build",
    [
        lambda: frozen(Hourglass(track_running_stats=True), smooth(2, 3, 4, 7, 8)),
        lambda: frozen(
            hpkern.BPCAPool2d(3, 2, 1, ceil_mode=True, n_components=2, track_running_stats=True),
            smooth(2, 3, 1, 10, 12)[:, :, 0],
        ),
    ],
    ids=["pool and unpool", "overlapping 2D"],
)
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_frozen_layer_exports_to_onnx(build, dynamo, tmp_path):
    model, x = build()
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (x.detach(),), path, input_names=["x"], dynamo=dynamo, verbose=False)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    assert "Conv" in {node.op_type for node in nodes}
    x = torch.randn_like(x)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), model(x))
