"""`hpkern bench pool`."""

import itertools
import os
from typing import Annotated

from typer import Option

from hpkern.cli import bench
from hpkern.cli.options import Overwrite

Several = list[str] | None


def pool(
    shape: Annotated[
        Several,
        Option(
            help="The shape of the input: NxCxDxHxW, or NxCxHxW.", show_default="1x32x80x96x112"
        ),
    ] = None,
    dtype: Annotated[
        Several, Option(help="The type of the input: float32, float64, float16 or bfloat16.")
    ] = None,
    layout: Annotated[
        Several, Option(help="The memory layout: contiguous or channels-last.")
    ] = None,
    mode: Annotated[
        Several,
        Option(
            help="What to time: exact pooling, running statistics, unpool, or the single passes."
        ),
    ] = None,
    device: bench.Device = "cpu",
    window: Annotated[
        str, Option(help="The size of the window. Give two sizes, such as 2x2, to pool 2D images.")
    ] = "2x2x2",
    stride: Annotated[
        str | None, Option(help="The step between windows.", show_default="the window")
    ] = None,
    padding: Annotated[int, Option(help="The padding on each side, as in MaxPool.")] = 0,
    dilation: Annotated[int, Option(help="The step within a window, as in MaxPool.")] = 1,
    ceil_mode: Annotated[bool, Option(help="Round the output size up, as in MaxPool.")] = False,
    scope: Annotated[
        str, Option(help="What shares one basis: a sample, batch or channel.")
    ] = "sample",
    components: Annotated[int, Option(help="How many principal components to keep.")] = 1,
    basis_grad: Annotated[bool, Option(help="Differentiate through the basis too.")] = True,
    reference: Annotated[
        bool, Option(help="Also time BPCA in plain PyTorch, which is slow.")
    ] = True,
    huge_pages: Annotated[
        bool, Option("--huge-pages", help="Give PyTorch's own tensors huge pages too (Linux).")
    ] = False,
    seconds: bench.Seconds = 0.5,
    json: bench.JsonPath = None,
    plot: bench.PlotPath = None,
    overwrite: Overwrite = False,
) -> None:
    """Time BPCA beside max and average pooling.

    Repeat --shape, --dtype, --layout or --mode to time each combination. Each defaults to the
    first choice that its help lists.
    """
    if huge_pages:
        os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch reads it at its first allocation
    from hpkern.bench import pool, report

    report.usable_device(device)
    kernel = bench.sizes(window, "--window")
    steps = bench.sizes(stride, "--stride") if stride else kernel
    default_shape = "8x32x256x256" if len(kernel) == 2 else "1x32x80x96x112"
    given_and_default = {
        "stride": (steps[0] if len(steps) == 1 else steps, kernel),
        "padding": (padding, 0),
        "dilation": (dilation, 1),
        "ceil_mode": (ceil_mode, False),
        "scope": (scope, "sample"),
        "n_components": (components, 1),
        "basis_grad": (basis_grad, True),
    }
    options = {key: given for key, (given, usual) in given_and_default.items() if given != usual}
    problems = [
        pool.Problem(*combination, device, kernel, options)
        for combination in itertools.product(
            [bench.sizes(each, "--shape") for each in shape or [default_shape]],
            dtype or ["float32"],
            layout or ["contiguous"],
        )
    ]
    comparisons = (
        comparison
        for problem, each_mode in itertools.product(problems, mode or ["exact"])
        for comparison in pool.comparisons(problem, each_mode, reference)
    )
    report.run(comparisons, device, seconds, json, plot, overwrite)
