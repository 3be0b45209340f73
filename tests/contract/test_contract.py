"""What every operation promises on every back end. An operation joins through hpkern/check."""

import pytest
import torch

import hpkern
from hpkern._runtime import torch_compat
from hpkern.check.cases import CASES
from tests.conftest import backend_params

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
each_case_and_backend = pytest.mark.parametrize(
    ("case", "backend"),
    [
        pytest.param(case, *each.values, marks=each.marks, id=f"{each.values[0]}-{case.name}")
        for case in CASES
        for each in backend_params(case.kernels.backends)
    ],
    indirect=["backend"],
)


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)


@each_case_and_backend
def test_matches_float64(case, backend, device):
    errors = case.errors(backend, device)
    assert errors.passes, errors


@each_case
def test_the_dispatcher_gives_the_same_bits(case, monkeypatch):
    """So what `opcheck` and the compilers see is what eager callers get."""
    expected = case.evaluate(case.inputs("cpu"))
    monkeypatch.setattr(torch_compat, "in_dispatch_mode", lambda: True)
    assert_same_bits(case.evaluate(case.inputs("cpu")), expected)


@each_case
def test_the_reference_calls_no_native_code_and_the_kernels_do(case, monkeypatch):
    def refuse(*_):
        raise LookupError

    monkeypatch.setattr(type(case.kernels), "primitives", refuse)
    with hpkern.use_backend("reference"):
        case.evaluate(case.inputs("cpu"))
    with hpkern.use_backend("cpu"), pytest.raises(LookupError):
        case.evaluate(case.inputs("cpu"))


@each_case_and_backend
def test_repeats_its_bits_and_keeps_its_inputs(case, device):
    inputs = case.inputs(device)
    outputs, gradients = case.evaluate(inputs)
    # In this mode torch.empty gives NaN, so an element that no kernel wrote cannot match.
    torch.use_deterministic_algorithms(True)
    try:
        assert_same_bits(case.evaluate(inputs), (outputs, gradients))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_bits(inputs, case.inputs(device))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "name"),
    [
        pytest.param(case, name, id=f"{name}-{case.name}")
        for case in CASES
        for name in case.kernels.backends
        if name != "cpu"
    ],
)
def test_replays_from_a_cuda_graph(case, name):
    """Capture fails on any host synchronisation, and misses work that is on another stream."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with hpkern.use_backend(name), torch.cuda.stream(stream):
        inputs = case.inputs("cuda")
        outputs, gradients = case.evaluate(inputs)
        with torch.cuda.graph(graph, stream=stream):
            captured_outputs, captured_gradients = case.evaluate(inputs)
        graph.replay()
        assert_same_bits(captured_outputs + captured_gradients, outputs + gradients)
