"""`hpkern bench unet`."""

import json

import pytest
import torch
from torch import nn

import hpkern
from hpkern.bench import networks, unet
from hpkern.bench.harness import measure
from hpkern.cli.bench_unet import unet as command
from tests.commands import invoke

OWN = "tests.nn.acceleration.networks:UNet"


def test_a_users_own_network(tmp_path):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.png"
    with hpkern.use_backend("cpu"):  # Otherwise PyTorch would get so small an input.
        result = invoke(
            f"bench unet {OWN} --shape 2x1x8x8x8 --seconds 0.001 --json", figures, "--plot", plot
        )
    assert result.exit_code == 0, result.output
    training, inference = json.loads(figures.read_text())["comparisons"].values()
    saved = {row["name"]: row["saved_bytes"] for row in training}
    # Whether its `.view` allows channels-last depends on the kernels that PyTorch picks here.
    saved.pop("stock, channels-last", None)
    assert list(saved) == ["accelerated", "stock", "BPCA", "BPCA, accelerated"]
    assert saved["accelerated"] < 0.6 * saved["stock"]
    assert all(row["saved_bytes"] == 0 for row in inference) and plot.exists()


def test_stock_is_also_timed_channels_last_where_its_forward_allows():
    network = networks.Network("plain", lambda: nn.Conv2d(2, 4, 3), (2, 2, 8, 8))
    training, _ = unet.comparisons(network, "cpu", compiled=False)
    contender = training.contenders[-1]
    model, *_ = contender.prepare(*training.checked_inputs())
    assert contender.name == "stock, channels-last" and model.weight.stride(1) == 1


class Awkward(nn.Module):
    """It cannot be channels-last, and nests its output."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)

    def forward(self, x):
        return {"scores": [self.conv(x).view(len(x), -1)]}


def test_a_network_that_uses_view_and_nests_its_output():
    training, _ = unet.comparisons(
        networks.Network("own", Awkward, (2, 2, 8, 8)), "cpu", compiled=False
    )
    assert [each.name for each in training.contenders] == ["accelerated", "stock"]
    model, optimizer, x = training.contenders[0].prepare(*training.checked_inputs())
    training.contenders[0].function(model, optimizer, x)
    assert optimizer.state[model.conv.weight]["momentum_buffer"].any()


def test_a_network_that_cannot_be_compiled_is_timed_without(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no C++ compiler\nand a long traceback")

    monkeypatch.setattr("torch.compile", refuse)
    _, inference = unet.comparisons(networks.Network("own", Awkward, (2, 2, 8, 8)), "cpu")
    with pytest.warns(UserWarning, match=r"'stock, compiled' fails.*no C\+\+ compiler$"):
        rows = measure(inference, torch.device("cpu"), 1e-3)
    assert [row.name for row in rows] == ["accelerated", "stock"]


def test_nothing_is_timed_if_the_outputs_differ(monkeypatch):
    monkeypatch.setattr(unet, "accelerate", lambda model: model.head.bias.data.add_(1))
    result = invoke(f"bench unet {OWN} --shape 2x1x8x8x8")
    assert result.exit_code == 1 and "wrong result" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("unet3000", "one of BasicUNet"),
        (OWN, "--shape"),
        ("no.such:thing --shape 1x1x8x8", "cannot find no.such:thing"),
        ("builtins:dict --shape 1x1x8x8", "must return a torch.nn.Module"),
        (f"{OWN} --shape 1x1x8x8x8 --dtype int8", "float32"),
    ],
)
def test_bad_arguments(arguments, message):
    result = invoke(f"bench unet {arguments}")
    assert result.exit_code == 1 and message in result.output


def test_the_help_names_every_network():
    text = command.__annotations__["network"].__metadata__[0].help
    assert all(network.name in text for network in networks.NETWORKS.values())
