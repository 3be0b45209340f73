import dataclasses
import json

import pytest
import torch

from hpkern._runtime import backends
from hpkern.bench import meters
from hpkern.check import report
from tests.commands import invoke, python

TINY = "bench pool --seconds 1e-6 --shape 1x3x8x10x12"


@pytest.fixture(autouse=True)
def no_large_copy(monkeypatch):
    monkeypatch.setattr(meters, "copy_bandwidth", lambda _: 1e10)


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "hpkern", "bench", "pool", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "Usage" in done.stdout
    assert "typer" in imported and not imported & {"torch", "numpy"}


@pytest.mark.parametrize(
    "options",
    [
        "--dtype float32 --dtype bfloat16 --layout channels-last",
        "--window 2x2 --shape 3x12x16",
        "--window 3x3x3 --stride 2 --padding 1 --ceil-mode",
        "--window 1x2x2 --dilation 2 --components 2 --no-basis-grad --scope batch",
    ],
)
def test_bench_pool(options, tmp_path):
    line = TINY.partition(" --shape")[0] if "--shape" in options else TINY
    modes = "--mode exact --mode running --mode unpool"
    result = invoke(f"{line} {modes} {options} --json", tmp_path / "pool.json")
    assert result.exit_code == 0, result.stderr
    comparisons = json.loads((tmp_path / "pool.json").read_text())["comparisons"]
    assert len(comparisons) == 7 * max(options.count("--dtype"), 1)
    for rows in comparisons.values():
        assert rows[0]["name"].endswith("(cpu)") and rows[-1]["name"] == "plain-PyTorch BPCA"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench pool --shape 32xbig", "got '32xbig'"),
        ("bench pool --shape 8x8x8", "got (8, 8, 8)"),
        ("bench pool --shape 1x4x1x8x8", "size (1, 8, 8)"),
        ("bench pool --shape 99999x32x200x200x200", "GiB"),
        ("bench pool --dtype int8", "got 'int8'"),
        ("bench pool --layout nhwc", "got 'nhwc'"),
        ("bench pool --mode fast", "got 'fast'"),
        ("bench pool --device cuda:99", "got 'cuda:99'"),
        ("bench pool --seconds 0", "got 0"),
        ("bench pool --plot table.txt", "got table.txt"),
        ("bench pool --json .", "got the folder"),
        ("bench pool --json a.png --plot ./a.png --overwrite", "got a.png for two"),
        ("check --backend metal", "got 'metal'"),
        ("check --only nothing-like-it", "'nothing-like-it'"),
    ],
)
def test_bad_input_gives_one_line_on_stderr(line, message):
    result = invoke(line)
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: ") and message in result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is present")
def test_check_says_what_cannot_run(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(report, "CASES", report.CASES[:2])
    result = invoke("check")
    assert result.exit_code == 0
    assert "cpu     2 of 2 cases match" in result.stdout
    assert "triton  cannot run: PyTorch sees no CUDA device" in result.stdout
    assert invoke("check --backend cuda").exit_code == 1


def test_check_fails_on_a_wrong_result_or_an_error(monkeypatch):
    good = report.CASES[0]

    def wrong(*inputs):
        on_reference = backends.requested() == "reference"
        return good.function(*(each if on_reference else each.flip(-1) for each in inputs))

    faulty = [dataclasses.replace(good, function=each) for each in (wrong, lambda *_: 1 / 0)]
    monkeypatch.setattr(report, "CASES", [*faulty, good])
    result = invoke("check --backend cpu")
    assert result.exit_code == 1 and "1 of 3 cases match" in result.stderr
    assert result.stdout.count("BAD") == 2
