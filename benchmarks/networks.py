"""The speed page's tables of whole networks and of their layers, and the README's plot.

THP_MEM_ALLOC_ENABLE=1 python -m benchmarks.networks [training] [inference] [layers] [plot]
"""

import dataclasses
import json
import sys

import torch
from matplotlib.figure import Figure

from benchmarks import test_loss, test_unet
from benchmarks.stored import RESULTS, ROOT, store
from hpkern.bench import conv, loss, networks, norm, unet
from hpkern.bench.harness import measure

COMMAND = "THP_MEM_ALLOC_ENABLE=1 python -m benchmarks.networks"
OURS = "accelerated", "hpkern", "group_norm_act", "DiceCELoss"


def best_of_each_side(comparison, seconds=0.5):
    """The measurements of hpkern's fastest form, and of the fastest peer."""
    torch.compiler.reset()  # or it would stop compiling, after too many networks of one class
    contenders = [each for each in comparison.contenders if "BPCA" not in each.name]
    comparison = dataclasses.replace(comparison, contenders=contenders)
    rows = sorted(measure(comparison, torch.device("cpu"), seconds), key=lambda row: row.seconds)
    print(comparison.name, {row.name: round(row.seconds * 1e3, 2) for row in rows}, flush=True)
    ours = next(row for row in rows if row.name.startswith(OURS))
    return ours, next(row for row in rows if not row.name.startswith(OURS))


def times(ours, peer):
    return {
        "hpkern ms": ours.seconds * 1e3,
        "Fastest peer": peer.name,
        "Its ms": peer.seconds * 1e3,
        "Gain": peer.seconds / ours.seconds,
    }


def size(shape):
    return "×".join(map(str, shape))


def training():
    rows = []
    jobs = [(name, "float32") for name in test_unet.NAMES]
    for name, dtype in [*jobs, ("PlainConvUNet", "bfloat16"), ("BasicUNet-16", "bfloat16")]:
        network = networks.find(name, None)
        comparison, _ = unet.comparisons(network, "cpu", dtype, compiled=dtype == "float32")
        ours, peer = best_of_each_side(comparison)
        memory = {
            "Saved": ours.saved_bytes / peer.saved_bytes,
            "Peak": ours.peak_bytes / peer.peak_bytes,
        }
        job = {"Network": name, "Input": size(network.shape), "Type": dtype}
        rows.append(job | times(ours, peer) | memory)
    method = (
        "Forward, backward and an SGD update after `accelerate`, beside the stock network in eager "
        "mode, channels-last and, in float32, compiled; bfloat16 is autocast. Saved (for the "
        "backward pass) and Peak are memory, as a share of that peer's. PyTorch fails to "
        "compile the 2D network."
    )
    store("training", f"{COMMAND} training", method, rows)


def inference():
    rows = []
    for name in test_unet.NAMES:
        network = networks.find(name, None)
        _, comparison = unet.comparisons(network, "cpu", compiled=False)
        job = {"Network": name, "Input": size((1, *network.shape[1:]))}
        rows.append(job | times(*best_of_each_side(test_unet.with_runtimes(comparison))))
    method = (
        "One patch in float32, beside eager PyTorch, OpenVINO and ONNX Runtime. Norms and fresh "
        "memory take about a third of hpkern's time, and in 2D Winograd saves less."
    )
    store("inference", f"{COMMAND} inference", method, rows)


def layers():
    *_, norms = norm.comparisons((2, 32, 64, 64, 64), 32)
    comparisons = [
        *conv.comparisons((1, 32, 56, 64, 48), 32),
        *conv.comparisons((2, 128, 20, 16, 16), 128),
        norms,
        *(
            loss.comparison(shape, peers=test_loss.peers())
            for shape in [(2, 3, 64, 64, 64), (2, 118, 48, 48, 48)]
        ),
    ]
    rows = [{"Job": each.name} | times(*best_of_each_side(each)) for each in comparisons]
    method = (
        "Convolutions are 3×3×3, each side in its faster layout; PyTorch's are oneDNN. The loss "
        "runs forward and backward, beside MONAI's, nnU-Net's and a compiled one in plain PyTorch."
    )
    store("layers", f"{COMMAND} layers", method, rows)


def plot():
    rows = json.loads((RESULTS / "training.json").read_text())["rows"]
    rows = [row for row in rows if row["Type"] == "float32"]
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes, places = figure.subplots(), torch.arange(len(rows))
    peer = "the fastest of eager, channels-last and compiled"
    axes.barh(places - 0.2, [row["Its ms"] for row in rows], 0.38, color="darkgray", label=peer)
    bars = axes.barh(places + 0.2, [row["hpkern ms"] for row in rows], 0.38, label="accelerated")
    axes.bar_label(bars, [f"{row['Gain']:.1f}× as fast" for row in rows], padding=4)
    axes.set_yticks(places, [row["Network"] for row in rows])
    axes.set_xlabel("one training step on two CPU cores, in milliseconds")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs/images/accelerate.png", dpi=110)


if __name__ == "__main__":
    for part in training, inference, layers, plot:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
