"""The loss under autograd, in several processes, and under PyTorch's own checks and compilers."""

import importlib.util

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import hpkern
from tests.ops.loss.test_values import nnunet_loss, problem, with_gradient

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_saves_only_its_inputs_and_small_tensors():
    inputs, saved = problem(2, 3, 8, 8), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        hpkern.DiceCELoss()(*inputs)
    large = [each.data_ptr() for each in saved if each.numel() > 24]
    assert large == [each.data_ptr() for each in inputs]


def test_first_and_second_derivatives():
    logits, labels = problem(2, 3, 4, dtype=torch.float64)
    loss = hpkern.DiceCELoss(ignore_index=1, weight=[1, 2, 3])
    assert torch.autograd.gradcheck(loss, (logits, labels), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, (logits, labels))


def test_per_sample_gradients_by_torch_func():
    loss, (logits, labels) = hpkern.DiceCELoss(), problem(2, 3, 4, 5)
    per_sample = torch.vmap(torch.func.grad(lambda x, y: loss(x[None], y[None])))
    assert_close(per_sample(logits, labels) / 2, with_gradient(loss, logits, labels)[1])
    with pytest.raises(RuntimeError, match="out of bounds"):
        per_sample(logits, labels + 1)


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck(place, channels_last):
    logits, labels = problem(2, 3, 4, 5, channels_last=channels_last, device=place)
    logits, grad = logits.detach(), torch.randn(2, 4, 3, dtype=torch.float64, device=place)
    for operator, *arguments in [
        (torch.ops.hpkern.loss_class_sums, logits.clone().requires_grad_(), labels, None, False),
        (torch.ops.hpkern.loss_backward, grad, logits, labels, 2, True),
    ]:
        assert set(torch.library.opcheck(operator, (*arguments, "auto")).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(dynamic):
    loss = hpkern.DiceCELoss(False, True, 255, weight=[1, 2, 3])
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for logits, labels in problem(2, 3, 4, 5), problem(4, 3, 7, 6, channels_last=True):
        assert_close(with_gradient(compiled, logits, labels), with_gradient(loss, logits, labels))
    with pytest.raises(ValueError, match="got 3"):
        compiled(logits, labels + 1)


def test_monai_tensors():
    monai = pytest.importorskip("monai")
    loss, inputs = hpkern.DiceCELoss(), problem(2, 3, 4, 5, 6)
    logits, labels = (
        monai.data.list_data_collate([monai.data.MetaTensor(sample) for sample in each.detach()])
        for each in inputs
    )
    actual = with_gradient(loss, logits.requires_grad_(), labels.float())
    assert type(actual[0]) is torch.Tensor
    assert_close(actual, with_gradient(loss, *inputs))


def losses_of_one_process(rank, folder, logits, labels):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    inputs = logits[rank, None], labels[rank, None]
    ours = hpkern.DiceCELoss(False, True, negative_dice=True, sync=True)
    found = with_gradient(ours, *inputs)
    if importlib.util.find_spec("nnunetv2"):
        assert_close(found, with_gradient(nnunet_loss(True, ddp=True), *inputs))
    torch.save([each.detach() for each in found], folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_batch_dice_over_two_processes(tmp_path):
    inputs = problem(2, 3, 4, 5)
    torch.multiprocessing.spawn(losses_of_one_process, (tmp_path, *inputs), nprocs=2)
    values, grads = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True)
    # DistributedDataParallel averages over the processes. Alone, `sync` does nothing.
    whole = hpkern.DiceCELoss(False, True, negative_dice=True, sync=True)
    assert_close((sum(values) / 2, torch.cat(grads) / 2), with_gradient(whole, *inputs))
