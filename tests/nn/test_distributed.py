"""Running statistics under DistributedDataParallel."""

import copy
import gc

import torch
import torch.distributed as dist
from torch.testing import assert_close

import hpkern
from hpkern.check.bpca import smooth


def train_two_steps(rank, folder, batches):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for sync in (False, True):
        scale = torch.nn.Conv3d(3, 3, 1, groups=3, bias=False)
        torch.nn.init.ones_(scale.weight)
        layer = hpkern.BPCAPool3d(track_running_stats=True, sync=sync)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(scale, layer))
        for batch in batches:
            y = model(batch[1:] if rank else batch[:1])
            y.square().sum().backward()
        torch.save((y.detach(), layer.state_dict()), folder / f"{sync}-{rank}.pt")
    # A model that outlives its group keeps gloo's threads running, which can abort the exit.
    del model, y
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes(tmp_path):
    spread = torch.tensor([1.0, 2, 3]).view(3, 1, 1, 1, 1)
    batches = [smooth(3, 3, 4, 6, 8).detach() * spread + spread for _ in range(2)]
    torch.multiprocessing.spawn(train_two_steps, (tmp_path, batches), nprocs=2)

    whole = hpkern.BPCAPool3d(track_running_stats=True)
    first_rank = copy.deepcopy(whole)
    y = [whole(batch) for batch in batches][-1]
    for rank, part in enumerate((y[:1], y[1:])):
        assert_close(
            torch.load(tmp_path / f"True-{rank}.pt"),
            (part, whole.state_dict()),
            rtol=1e-5,
            atol=1e-5,
        )

    # Without sync, every step starts from the first process's buffers, as with BatchNorm.
    first_rank(batches[0][:1])
    assert_close(torch.load(tmp_path / "False-1.pt")[0], first_rank(batches[1][1:]))
