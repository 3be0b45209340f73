"""The private PyTorch APIs answer as we assume. This also runs on the oldest supported PyTorch."""

import re
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import hpkern
from hpkern._runtime import torch_compat


class Asks(torch.nn.Module):
    """Its output says what the question answered while the graph was recorded."""

    def __init__(self, question):
        super().__init__()
        self.question = question

    def forward(self, x):
        return x + 1 if self.question() else x - 1


X = torch.zeros(())
RECORDERS = {
    "eager": lambda module: module,
    "compile": lambda module: torch.compile(module, backend="eager", fullgraph=True),
    "export": lambda module: torch.export.export(module, (X,)).module(),
    "strict export": lambda module: torch.export.export(module, (X,), strict=True).module(),
    "jit.trace": lambda module: torch.jit.trace(module, X, check_trace=False),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("name", RECORDERS)
def test_tracing_and_exporting(name):
    def answer(question):
        torch.compiler.reset()
        return bool(RECORDERS[name](Asks(question))(X) > 0)

    assert answer(torch_compat.is_tracing) == (name != "eager")
    assert answer(torch_compat.is_exporting) == (name not in ("eager", "compile"))


def test_a_compiled_frozen_layer_runs_its_kernels_under_autocast():
    layer, x = hpkern.BPCAPool3d(track_running_stats=True), torch.randn(2, 3, 4, 6, 8) + 30
    layer(x)
    compiled = torch.compile(layer.eval(), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(compiled(x), layer(x))


def test_modes_and_transforms():
    seen = []

    def look(x):
        seen.append(torch_compat.in_function_transform())
        return x

    look(X), torch.func.grad(look)(X), torch.vmap(look)(X[None])
    with forward_ad.dual_level():
        look(X)
    assert seen == [False, True, True, True]
    assert not torch_compat.in_dispatch_mode()
    with FakeTensorMode():
        assert torch_compat.in_dispatch_mode()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    seen = []

    def look(x):
        seen.append((torch_compat.may_be_recomputed(), torch_compat.in_backward_pass()))
        return x.sin()

    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            look(X)
    assert seen == [(False, False)] * 3
    checkpoint(look, X.clone().requires_grad_(), use_reentrant=reentrant).backward()
    assert seen[3] == (True, False)
    assert seen[4][1]


def test_plain_tensors():
    x = torch.ones(2)
    assert torch_compat.is_plain(x)
    assert torch_compat.is_plain(torch.nn.Parameter(x))
    lazily_negated, subclass = torch.complex(x, x).conj().imag, type("Sub", (torch.Tensor,), {})
    for other in x.to("meta"), x.to_sparse(), lazily_negated, x.as_subclass(subclass):
        assert not torch_compat.is_plain(other)


def test_a_constant_function_is_not_traced():
    @torch_compat.constant_when_compiled
    def untraceable():
        return Path(__file__).exists()

    assert torch.compile(Asks(untraceable), backend="eager", fullgraph=True)(X) == 1


@pytest.mark.gpu
def test_the_current_device_and_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        index = torch_compat.current_cuda_device()
        assert index == torch.cuda.current_device()
        assert torch_compat.current_cuda_stream(index) == stream.cuda_stream


def test_no_other_file_uses_a_private_api():
    sources = Path(hpkern.__file__).parent.rglob("*.py")
    users = [
        path.name for path in sources if re.search(r"\btorch(\.\w+)*\._[A-Za-z]", path.read_text())
    ]
    assert users == ["torch_compat.py"]
