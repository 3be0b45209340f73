import itertools
import json

import numpy as np
import pytest
import torch

from hpkern._runtime import backends
from hpkern.bench import meters, report
from hpkern.bench.harness import Comparison, Contender, measure, on_each_backend, require_close
from hpkern.ops.bpca.primitives import KERNELS

MIB = 2**20
CPU = torch.device("cpu")


def doubling(function=lambda x: 2 * x, device="cpu", peers=()):
    return Comparison(
        "double [x]",
        make_inputs=lambda: [torch.randn(MIB // 4, device=device)],
        check=lambda x: require_close(function(x), 2 * x.double(), 1e-6),
        contenders=[
            *on_each_backend(KERNELS, "ours", function, device, bytes_moved=2 * MIB),
            Contender("NumPy", lambda x: 2 * x, prepare=lambda x: [x.cpu().numpy()]),
            *peers,
        ],
    )


@pytest.fixture(autouse=True)
def no_large_copy(monkeypatch):
    monkeypatch.setattr(meters, "copy_bandwidth", lambda _: 1e10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_prints_and_saves(device, tmp_path, capsys):
    figures, plot = tmp_path / "new" / "figures.json", tmp_path / "plot.PNG"
    report.run([doubling(device=device)], device, 0.001, figures, plot)
    saved = json.loads(figures.read_text())
    first, *_, last = saved["comparisons"]["double [x]"]
    assert last["name"] == "NumPy"
    assert 0 < first["quartiles"][0] <= first["seconds"] <= first["quartiles"][1]
    assert first["peak_bytes"] == pytest.approx(MIB, rel=0.05)
    assert (first["gpu_seconds"] is not None) == (device == "cuda")
    assert saved["machine"]["torch"] == torch.__version__
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "double [x]" in capsys.readouterr().out


def test_a_wrong_result_is_neither_timed_nor_saved(tmp_path):
    calls = []
    wrong = doubling(lambda x: 3 * x, peers=[Contender("peer", calls.append)])
    with pytest.raises(RuntimeError, match=r"wrong result on 'cpu'.*5.0e-01"):
        report.run([wrong], "cpu", json_path=tmp_path / "figures.json")
    assert not calls and not list(tmp_path.iterdir())


def test_contenders_take_turns_each_on_its_back_end():
    seen = []

    def note(_):
        seen.append(backends.requested())

    peers = [Contender(name, note, backend=name) for name in ("cpu", "reference")]
    measure(doubling(peers=peers), CPU, 1e-9)
    assert [name for name, _ in itertools.groupby(seen)][-10:] == ["cpu", "reference"] * 5


def test_peak_memory_counts_temporaries_and_arrays():
    assert meters.peak_bytes(lambda: torch.ones(MIB).sum(), CPU) == pytest.approx(4 * MIB, rel=0.02)
    assert meters.peak_bytes(lambda: np.ones(MIB).sum(), CPU) == pytest.approx(8 * MIB, rel=0.02)


def test_keeps_an_existing_file_unless_told(tmp_path):
    figures = tmp_path / "figures.json"
    figures.write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        report.run([doubling()], "cpu", 0.001, figures)
    assert figures.read_text() == "mine"
    report.run([doubling()], "cpu", 0.001, figures, overwrite=True)
    assert "comparisons" in json.loads(figures.read_text())
