"""Whole networks. On a CPU, inference also stands beside OpenVINO and ONNX Runtime in float32."""

import dataclasses
import io
import warnings

import torch

from hpkern.bench import networks, unet
from hpkern.bench.harness import Contender

NAMES = ["PlainConvUNet", "BasicUNet", "BasicUNet-16", "SegResNet", "BasicUNet-2D"]


def as_onnx(model, x):
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), stream, input_names=["x"], dynamo=False)
    return stream.getvalue()


def with_onnx_runtime(model, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(as_onnx(model, x), options)
    return [lambda: session.run(None, {"x": x.numpy()})]


def with_openvino(model, x):
    import openvino

    core = openvino.Core()
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(as_onnx(model, x)), "CPU", options)
    request = compiled.create_infer_request()
    return [lambda: request.infer([x.numpy()], share_inputs=True, share_outputs=True)]


RUNTIMES = [
    Contender("OpenVINO", lambda call: call(), prepare=with_openvino),
    Contender("ONNX Runtime", lambda call: call(), prepare=with_onnx_runtime),
]


def with_runtimes(inference):
    """PyTorch's profiler cannot see their memory."""
    contenders = [*inference.contenders, *RUNTIMES]
    return dataclasses.replace(inference, contenders=contenders, is_about_memory=False)


def comparisons(device):
    for name in NAMES:
        training, inference = unet.comparisons(networks.find(name, None), device)
        yield training
        yield with_runtimes(inference) if device == "cpu" else inference


def test_unet(time_contender, comparison, contender):
    time_contender(comparison, contender)
