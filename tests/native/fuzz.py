"""Random calls of the public functions, with any shape, strides, type and non-finite values.

Calls are checked against the reference where their values are ordinary. Otherwise they may raise,
but must not crash. Each call is printed first, so that the last line names a crash.
"""

import functools
import math
import random

import torch

import hpkern
from hpkern import functional as HF
from hpkern.bench.normalizers import template
from hpkern.bench.resize import interpolate
from hpkern.check.case import Case, error
from hpkern.check.resize import smooth_scores
from hpkern.ops.conv import checks as conv_checks
from hpkern.ops.conv import functional as conv
from hpkern.stain.unet import UNet

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 65)
POISONS = (math.nan, math.inf, -math.inf, 3e38, -1e300, 1e-42, 5e-324)


def sizes(count, most, least=1):
    while math.prod(drawn := [max(least, random.choice(SIZES)) for _ in range(count)]) > most:
        pass
    return drawn


def laid_out(values):
    """The same values in an allocation that ends where they do, so that an overrun is seen."""
    order = list(range(values.dim()))
    layout = random.choice(["dense", "dense", "channels-last", "permuted", "sliced", "broadcast"])
    if layout == "broadcast" and values.numel() and order:
        return values.narrow(random.choice(order), 0, 1).clone().expand(values.shape)
    if layout == "channels-last" and len(order) > 2:
        order.append(order.pop(1))
    if layout == "permuted":
        random.shuffle(order)
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis] = step = step * (random.choice([1, 1, 2]) if layout == "sliced" else 1)
        step *= max(values.shape[axis], 1) + (layout == "sliced") * random.randrange(3)
    return torch.empty_strided(values.shape, strides, dtype=values.dtype).copy_(values)


def tensor(values, dtype, poisoned):
    for _ in range(random.randint(1, 4) * (poisoned and values.numel() > 0)):
        values.view(-1)[random.randrange(values.numel())] = random.choice(POISONS)
    return laid_out(values.to(dtype))


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def pooling(poisoned):
    dims, dtype = random.choice([2, 3]), random.choice(FLOATS)
    kernel = [random.choice([1, 2, 2, 2, 3, 3, 4]) for _ in range(dims)]
    if random.random() < 0.25:  # around the width of a vector
        kernel[-3:] = *[random.choice([1, 2]) for _ in kernel[1:]], random.choice([5, 8, 9, 16, 17])
    window = {"kernel_size": kernel}
    if random.random() < 0.5:
        window["stride"] = [random.choice([1, 2, 2, 3, size, 19]) for size in kernel]
        window["dilation"] = gaps = [random.choice([1, 1, 1, 1, 2, 7]) for _ in kernel]
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
        window["padding"] = [random.randint(0, span // 2) for span in spans]
    options = {
        "ceil_mode": random.random() < 0.3,
        "n_components": random.choice([1, 1, 1, 2]),
        "scope": random.choice(["sample", "sample", "batch", "channel"]),
        "basis_grad": random.random() < 0.8,
        "track_running_stats": random.random() < 0.3,
    }
    shape = [random.choice([0, 1, 1, 2, 3]), *sizes(1 + dims, 20_000, random.choice([1, 4]))]
    if random.random() < 0.3:  # several tiles along one axis, and enough work for threads
        shape[1:] = sizes(1 + dims, 600 if dims == 3 else 60, random.choice([1, 3]))
        axis = random.choice([1, -2, -1, -1])
        shape[axis] = random.randint(5000, 50_000) * shape[axis] // math.prod(shape[1:])

    def pool_and_unpool(x):
        pool = getattr(hpkern, f"BPCAPool{dims}d")(**window, **options, return_basis=True)
        y, basis = pool(x)
        unpool = getattr(hpkern, f"BPCAUnpool{dims}d")(**window)
        return y, unpool(laid_out(y), basis, x.shape)

    # Tied eigenvalues leave the basis open, so only the fixed one of a first step is compared.
    x = tensor(normal(*shape), dtype, poisoned).requires_grad_()
    return pool_and_unpool, [x], (window, options), options["track_running_stats"]


def colours(poisoned):
    count, dtype = random.randrange(4), random.choice([torch.uint8] * 2 + [*FLOATS])
    values = torch.rand(count, 3, *sizes(2, 5000), dtype=torch.float64)
    images = tensor(values * 255 if dtype == torch.uint8 else values, dtype, poisoned)
    options = random.choice([{}, {"mean": 0.5, "std": 0.25}])
    if random.random() < 0.5:
        function, parameters = HF.hsv_jitter, [normal(count), normal(count).clamp(-1, 1)]
    else:
        function, parameters = HF.hed_jitter, [1 + 0.1 * normal(count, 3), 0.1 * normal(count, 3)]
        options["density"] = random.choice(["tellez", "beer-lambert"])
    inputs = [
        images,
        *(tensor(each, torch.float32, poisoned and random.random() < 0.5) for each in parameters),
    ]
    for each in inputs:
        each.requires_grad_(function is HF.hed_jitter and dtype != torch.uint8)
    return lambda *inputs: function(*inputs, **options), inputs, (function.__name__, options), True


@functools.cache
def fitted_normalizers():
    network = hpkern.stain.Network().adopt(UNet(1))
    return hpkern.stain.Reinhard().fit(template()).fit_source((template() / 255) ** 2), network


def cpu_only(poisoned):
    """The kernels that only the CPU has."""
    dtype, seed = random.choice([torch.uint8] * 2 + [*FLOATS]), random.randrange(1000)
    size = random.choice([sizes(2, 5000)] * 4 + [(131, 9), (3, 530)])
    values = torch.rand(random.randrange(4), 3, *size, dtype=torch.float64)
    images = tensor(values * 255 if dtype == torch.uint8 else values, dtype, poisoned)
    masks = laid_out(values[:, : random.randint(1, 3)].to(random.choice([torch.int16, *FLOATS])))
    single, group = len(images) and random.random() < 0.5, random.choice(hpkern.stain.GROUPS)

    def augment(images):
        torch.manual_seed(seed)
        sample = {"image": images[0], "m": masks[0]} if single else {"image": images, "m": masks}
        return hpkern.stain.augmentation(group)(sample)["image"]

    def separate_and_combine(images):
        return HF.combine_stains(laid_out(HF.separate_stains(images)), dtype=dtype)

    def normalize(images):
        unchanged = normalizer(images)  # Random colours seldom pass for tissue.
        return normalizer.normalize(images) if images.numel() else unchanged

    normalizer = random.choice(fitted_normalizers())
    functions = augment, augment, normalize, separate_and_combine, hpkern.relevance_index
    function = random.choice(functions)
    return function, [images], (function.__name__, group), True


def maps(poisoned):
    dims, count, classes = random.choice([2, 3]), random.randrange(4), random.choice([1, 2, 9])
    channels, *source = sizes(1 + dims, 10_000)
    size = sizes(dims, 5000)
    weights = random.choice(
        [(classes, channels), (count, classes, channels), (count, classes, channels, *source)]
    )
    inputs = [
        tensor(normal(count, channels, *source), random.choice(FLOATS), poisoned),
        tensor(normal(*weights), random.choice(FLOATS), poisoned and random.random() < 0.5),
    ]
    if random.random() < 0.5:
        options = random.choice([size, None]), random.random() < 0.7, random.random() < 0.7
        return lambda *inputs: HF.cam(*inputs, *options), inputs, options, True
    images = laid_out(torch.randint(256, (count, random.choice([1, 3]), *size), dtype=torch.uint8))
    return lambda *inputs: HF.cam_overlay(*inputs, "gray"), [images, *inputs], "overlay", True


def spatial(poisoned):
    dtype, samples = random.choice(FLOATS), random.choice([1, 1, 2])
    shape, target = (samples, random.choice([1, 2]), *sizes(3, 20_000)), sizes(3, 20_000)

    def draw(*shape, scale=1):
        """In 64ths, so that both sides find the same cells."""
        values = (64 * scale * normal(*shape)).round() / 64
        return tensor(values, dtype, poisoned).requires_grad_(random.random() < 0.7)

    job = random.choice(["warp", "warp", "nearest", "compose", "smooth", "ncc", "information"])
    field = draw(samples, 3, *target, scale=random.choice([0.3, 3, 100]))
    if job in ("warp", "nearest"):
        affine = torch.eye(3, 4).double() + torch.randint(-2, 3, (samples, 3, 4)) / 8
        has_field, has_affine = random.choice([(True, False), (False, True), (True, True)])
        options = {"padding": random.choice(["zeros", "border", 3]), "size": target}
        inputs = [
            draw(*shape),
            *[field] * has_field,
            *[tensor(affine, dtype, poisoned).requires_grad_(random.random() < 0.5)] * has_affine,
        ]
        if job == "nearest":
            inputs, options["mode"] = [each.detach() for each in inputs], "nearest"

        def warp(volume, *maps):
            field, affine = maps[0] if has_field else None, maps[-1] if has_affine else None
            return HF.warp(volume, field, affine=affine, **options)

        return warp, inputs, options, True
    if job == "compose":
        inputs = [draw(samples, 3, *shape[2:]), field][random.randrange(2) :]
        return lambda *fields: HF.compose_fields(fields[0], fields[-1]), inputs, job, True
    if job == "smooth":
        sigma = [random.choice([0, 0.5, 1, 6]) for _ in range(3)]
        return functools.partial(HF.gaussian_smooth, sigma=sigma), [draw(*shape)], sigma, True
    weight = random.choice([None, laid_out(torch.rand(shape))])
    if job == "ncc":
        window = random.choice([3, 5, 9, [random.choice([1, 3, 7, 21]) for _ in range(3)]])
        loss, option = HF.local_ncc, window
    else:
        loss = functools.partial(HF.mutual_information, value_range=(-2.01, 2.01))
        option = random.choice([4, 9, 32])
    inputs = [draw(*shape), draw(*shape)]
    return lambda *pair: loss(*pair, option, weight=weight), inputs, (job, option), True


def norms(poisoned):
    dtype, groups = random.choice(FLOATS), random.choice([1, 1, 2, 3, 8])
    size, *volume = sizes(random.randint(2, 4), random.choice([300, 300, 40_000]) // groups)
    channels, slope = groups * size, random.choice([0.0, 0.1, 1.0, "shared", "per channel"])
    # Without a bias, a constant group lies on the activation's corner, and rounding picks its side.
    lengths = [] if slope == 1 and random.random() < 0.5 else [channels, channels]
    if isinstance(slope, str):
        lengths.append(1 if slope == "shared" else channels)
    inputs = [
        tensor(normal(random.randrange(4), channels, *volume), dtype, poisoned),
        *(tensor(normal(each), random.choice([dtype, torch.float32]), False) for each in lengths),
    ]

    def normalize(x, weight=None, bias=None, slope=slope):
        y = HF.group_norm_act(x, groups, weight, bias, 0.1, slope)
        return torch.cat([y[:, :1].detach(), y], 1)  # the gradient is a slice

    return normalize, [each.requires_grad_() for each in inputs], (groups, slope), True


def losses(poisoned):
    classes = random.choice([*SIZES, 118, 300])
    count, volume = random.randint(1, 3), sizes(random.randint(1, 3), 100_000 // classes)
    options = {
        "ignore_index": random.choice([None, None, 0, -1, 255]),
        "batch": random.random() < 0.5,
        "squared_pred": random.random() < 0.3,
    }
    labels = torch.randint(min(max(classes, 2), 128), (count, 1, *volume)).double()
    label_dtype = random.choice([torch.uint8, torch.int8, torch.int16, torch.int64, *FLOATS])
    inputs = [
        tensor(3 * normal(count, classes, *volume), random.choice(FLOATS), poisoned),
        tensor(labels, label_dtype, poisoned and random.random() < 0.5),
    ]
    inputs[0].requires_grad_()
    return functools.partial(HF.dice_ce_loss, **options), inputs, options, True


def convolution(poisoned):
    dims, transposed = random.choice([2, 3]), random.random() < 0.4
    filters = [
        (1, 1, 0),
        (3, 1, 0),
        (3, 1, 1),
        (3, 1, 2),
        (5, 1, 2),
        (5, 1, 4),
        (2, 2, 0),
        (3, 2, 1),
    ]
    depth, plane = random.choices(filters, k=2)
    kernel, stride, padding = zip(*[depth, plane, plane][-dims:], strict=True)
    extra = tuple(random.randrange(step) if transposed else 0 for step in stride)
    options = conv.Options(stride, padding, (1,) * dims, transposed, extra, 1)
    inputs, outputs = sizes(2, 1200)
    size = sizes(dims, 30_000 // max(inputs, outputs))
    if random.random() < 0.2:  # several strips
        size = [*sizes(dims - 1, 9), random.randint(70, 170)]
    shape = random.randint(1, 3), inputs, *size
    weight = *((inputs, outputs) if transposed else (outputs, inputs)), *kernel
    if conv_checks.output_shape(shape, weight, options) is None:
        return convolution(poisoned)
    dtype = random.choice([torch.float32] * 6 + [torch.bfloat16, torch.float16])
    values = normal(*shape), normal(*weight) / 16, normal(outputs)
    tensors = [
        tensor(each, dtype, poisoned).requires_grad_(random.random() < 0.8) for each in values
    ]
    # PyTorch's own half types round their sums far more coarsely.
    return (
        functools.partial(conv.convolution, options=options),
        tensors,
        options,
        dtype == torch.float32,
    )


def resizing(poisoned):
    dims, classes = random.choice([2, 3]), random.choice([*SIZES, 118, 256])
    shape, size = (random.randrange(3), classes, *sizes(dims, 50_000 // classes)), sizes(dims, 3000)
    dtype = random.choice([torch.uint8, torch.int16, torch.int32, torch.int64])
    values = smooth_scores(*shape, blob=random.choice([1, 30])).double()
    thickness = random.choice([1, 3, shape[2]])

    def chosen_scores(scores):
        """The labels themselves may differ at ties."""
        slabs = map(laid_out, scores.split(thickness, 2))
        labels = torch.cat(list(HF.resize_argmax_slabs(slabs, shape[2], size, dtype)), 1)
        return interpolate(scores.double(), size).gather(1, labels.long().unsqueeze(1))

    return chosen_scores, [tensor(values, random.choice(FLOATS), poisoned)], (size, thickness), True


def run(backend, seeds):
    """Return how many calls ran to their end."""
    finished = 0
    for seed in seeds:
        random.seed(seed)
        torch.manual_seed(seed)
        torch.set_num_threads(random.choice([1, 3]))
        poisoned = random.random() < 0.3
        draw = random.choice(
            [
                pooling,
                pooling,
                colours,
                maps,
                cpu_only,
                spatial,
                norms,
                losses,
                convolution,
                resizing,
            ]
        )
        function, inputs, options, comparable = draw(poisoned)
        print(
            seed,
            draw.__name__,
            [(x.shape, x.stride(), x.dtype) for x in inputs],
            options,
            flush=True,
        )
        case, state, results = Case("fuzz", list, function, 0, kernels=None), random.getstate(), []
        name = (
            "auto" if inputs[0].dtype == torch.float64 and draw in (colours, cpu_only) else backend
        )
        for each in [name, "reference"] if comparable and not poisoned else [name]:
            random.setstate(state)
            try:
                with hpkern.use_backend(each):
                    results.append(case.evaluate(inputs))
            except ValueError as refusal:
                results.append(str(refusal))
        if not isinstance(results[0], str):
            finished += 1
            assert poisoned or all(each.isfinite().all() for part in results[0] for each in part)
        if len(results) == 2:
            compare(*results)
    return finished


def compare(actual, expected):
    if isinstance(actual, str) or isinstance(expected, str):
        assert actual == expected
        return
    for ours, theirs in zip(actual[0] + actual[1], expected[0] + expected[1], strict=True):
        if ours.is_floating_point():
            tolerance = max(4 * torch.finfo(ours.dtype).eps, 1e-3)
            assert error(ours, theirs) <= tolerance or (ours - theirs).abs().max() < 1e-5
        else:
            assert error(ours, theirs) <= 1
