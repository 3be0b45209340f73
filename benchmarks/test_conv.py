from hpkern.bench import conv

JOBS = [
    ((1, 32, 64, 64, 64), 32),
    ((2, 64, 30, 36, 42), 32),
    ((2, 128, 16, 16, 16), 128),
    ((2, 256, 6, 6, 6), 256),
    ((8, 64, 112, 112), 64),
]


def comparisons(device):
    for shape, outputs in JOBS if device == "cpu" else ():
        yield from conv.comparisons(shape, outputs)


def test_conv(time_contender, comparison, contender):
    time_contender(comparison, contender)
