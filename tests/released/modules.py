"""The stored modules: fitted normalisers, running statistics and exported programs."""

import torch
from torch import nn

import hpkern
from hpkern import functional as HF
from hpkern import stain
from hpkern.bench.normalizers import tissue


def running_network():
    pool = hpkern.BPCAPool3d(2, n_components=2, track_running_stats=True)
    return nn.Sequential(nn.Conv3d(1, 2, 3, padding=1), pool)


def run_running_network(network, volume):
    """The result in evaluation, then the result and the state after one more training step."""
    with torch.no_grad():
        evaluated, trained = network.eval()(volume), network.train()(volume)
    state = {name: value for name, value in network.state_dict().items() if "running" in name}
    return {"evaluated": evaluated, "trained": trained, "state": state}


def run_program(program, inputs):
    """Two calls, since a program that is in training mode changes with the first."""
    module = program.module()
    with torch.no_grad():
        return [module(*inputs), module(*inputs)]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def _pool_and_unpool(volume):
    pooled, basis = HF.bpca_pool3d(volume, 2, n_components=2, return_basis=True)
    return HF.bpca_unpool3d(pooled, basis, 2)


def _volume(*shape):
    """Neighbouring voxels are alike, so the leading components are well separated."""
    noise = torch.randn(shape)
    return noise.cumsum(-1) + 0.5 * noise.cumsum(-2)


def _programs():
    volume, image = _volume(2, 2, 6, 6, 8), _volume(2, 3, 9, 10)
    features, weights = torch.randn(2, 4, 3, 3), torch.randn(2, 4)
    tiles, small = tissue((2, 12, 12)), 0.05 * torch.randn(4, 2, 3)
    return {
        "bpca3d": (hpkern.BPCAPool3d(2), volume),
        "bpca2d-overlapping": (hpkern.BPCAPool2d(3, 2, 1, scope="channel"), image),
        "bpca-unpool": (Function(_pool_and_unpool), volume),
        "bpca-running-training": (hpkern.BPCAPool3d(2, track_running_stats=True), volume),
        "cam": (Function(lambda f, w: HF.cam(f, w, (12, 12))), features, weights),
        "cam-overlay": (Function(HF.cam_overlay), tiles, features, weights),
        "hed-jitter": (Function(HF.hed_jitter), tiles / 255, 1 + small[0], small[1]),
        "hsv-jitter": (Function(HF.hsv_jitter), tiles / 255, small[2, :, 0], 1 + small[3, :, 0]),
    }


def store(release):
    torch.manual_seed(0)
    _store_normalizers(release / "normalizers")
    _store_running_statistics(release / "running-statistics")
    for name, (module, *inputs) in _programs().items():
        _store_program(release / "programs" / name, module, tuple(inputs))


def _store_normalizers(folder):
    folder.mkdir()
    template = tissue((1, 96, 96), ((0.56, 0.72, 0.41), (0.22, 0.80, 0.56)), (1.3, 0.8))[0]
    tiles = tissue((2, 48, 48))
    torch.save(tiles, folder / "tiles.pt")
    normalizers = {
        "grayscale": stain.Grayscale(),
        "network": stain.Network(width=2, steps=150).fit(template),
        "macenko-standard": stain.Macenko().fit(),
    }
    for kind in stain.Macenko, stain.Vahadane, stain.Reinhard, stain.LUT:
        name = kind.__name__.lower()
        normalizers[name] = kind().fit(template)
        normalizers[f"{name}-slide"] = kind().fit(template).fit_source(tiles)
    for name, normalizer in normalizers.items():
        (folder / name).mkdir()
        torch.save(normalizer.state_dict(), folder / name / "state.pt")
        torch.save(normalizer(tiles), folder / name / "expected.pt")


def _store_running_statistics(folder):
    folder.mkdir()
    network = running_network()
    for _ in range(3):
        network(_volume(2, 1, 6, 6, 8))
    torch.save(network.state_dict(), folder / "state.pt")
    volume = _volume(2, 1, 6, 6, 8)
    torch.save((volume, run_running_network(network, volume)), folder / "expected.pt")


def _store_program(folder, module, inputs):
    folder.mkdir(parents=True)
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    torch.export.save(program, folder / "program.pt2")
    results = run_program(torch.export.load(folder / "program.pt2"), inputs)
    torch.save((inputs, results), folder / "expected.pt")
