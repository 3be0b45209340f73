import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hpkern
from hpkern import functional as HF
from hpkern.bench.meters import peak_bytes
from tests.commands import invoke


def operands(*size, device="cpu"):
    images = torch.rand(2, 1, 1, *size, device=device)
    field = 2 * torch.randn(1, 3, *size, device=device)
    return [each.clone().requires_grad_() for each in (*images, field)]


def everything(moving, fixed, velocity):
    field = HF.integrate_velocity(HF.gaussian_smooth(velocity, 0.7), 2)
    affine = 0.9 * torch.eye(4, device=field.device)
    warped = HF.warp(moving, HF.compose_fields(field, velocity), affine=affine)
    mask = HF.warp(fixed > 0.2, field, mode="nearest")
    return HF.local_ncc(warped, fixed, 3, weight=mask) + HF.mutual_information(warped, fixed, 8)


def with_gradients(function, inputs):
    loss = function(*inputs)
    return loss, *torch.autograd.grad(loss, inputs)


def test_opcheck():
    ops, (a, b, field), size = torch.ops.hpkern, operands(2, 3, 4), [2, 3, 4]
    for operator, arguments in [
        (ops.warp, (a, field, None, size, "zeros", 0.0)),
        (ops.warp_nearest, (a.byte(), field.detach(), None, size, "fill", torch.ones(()).byte())),
        (ops.compose_fields, (field, None)),
        (ops.gaussian_smooth, (a, [1.0, 0.0, 0.5])),
        (ops.ncc_sums, (a, b, None, [3, 3, 3], 1e-5, 2)),
        (ops.joint_histogram, (a, b, None, 5)),
    ]:
        torch.library.opcheck(operator, (*arguments, "auto"))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiles_without_graph_breaks(dynamic):
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    inputs = operands(4, 5, 6)
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(everything, inputs))


def test_meta_tensors_give_the_shapes():
    inputs = operands(4, 5, 6, device="meta")
    _, *grads = with_gradients(everything, inputs)
    assert [each.shape for each in grads] == [each.shape for each in inputs]


def test_ncc_can_be_differentiated_where_it_did_not_expect_to_be():
    a, b, _ = operands(3, 4, 5)
    sums = (torch.ops.hpkern.ncc_sums(a, b, None, [3] * 3, 1e-5, n, "auto")[0] for n in (0, 2))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (a, b)) for each in sums))


def test_the_kernels_bits_do_not_depend_on_the_threads():
    a, b, field = operands(21, 30, 70)
    outputs = [
        lambda: HF.warp(a, field),
        lambda: HF.compose_fields(field, field),
        lambda: HF.gaussian_smooth(a, 1),
        lambda: HF.local_ncc(a, b),
    ]
    results, before = [], torch.get_num_threads()
    try:
        for threads in 1, 2, 5:
            torch.set_num_threads(threads)
            made = [make() for make in outputs]
            grads = torch.autograd.grad(made, (a, b, field), [each.detach() for each in made])
            results.append((made, grads))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_the_references_need_no_float64():
    class Float32Only(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            assert getattr(result, "dtype", None) != torch.float64, operator
            return result

    inputs = operands(4, 5, 6)
    with hpkern.use_backend("reference"), Float32Only():
        found = with_gradients(everything, inputs)
    torch.testing.assert_close(found, with_gradients(everything, inputs))


def test_little_is_allocated_beside_the_results():
    a, b, field = operands(16, 16, 32)
    for call, leaves, volumes in [
        (lambda: HF.warp(a, field), [a, field], 5),
        (lambda: HF.compose_fields(field, field), [field], 6),
        (lambda: HF.local_ncc(a, b.detach()), [a], 4),
    ]:
        upstream = torch.ones_like(call())

        def both_passes(call=call, leaves=leaves, upstream=upstream):
            return torch.autograd.grad(call(), leaves, upstream)

        assert peak_bytes(both_passes, a.device) < (volumes + 0.5) * a.nbytes


@pytest.mark.parametrize(("command", "tables"), [("warp", 4), ("ncc", 2)])
def test_the_bench_commands(command, tables, tmp_path, monkeypatch):
    monkeypatch.setattr("hpkern.bench.meters.copy_bandwidth", lambda _: 1e9)
    result = invoke(f"bench {command} --size 4x5x6 --seconds 0.001 --json", tmp_path / "a.json")
    assert result.exit_code == 0, result.output
    assert len(json.loads((tmp_path / "a.json").read_text())["comparisons"]) == tables
    assert "DxHxW" in invoke(f"bench {command} --size 4x5").stderr
