"""A training step and a prediction of the full-size MVT-OFML, on the CPU.

`python -m benchmarks.mvt_ofml [BATCH]` prints the figures of docs/benchmarks.md.
"""

import resource
import statistics
import sys

import torch

from hpkern.bench import meters
from hpkern.recipes.mvt_ofml.network import create_network, create_resnet
from hpkern.recipes.mvt_ofml.settings import Settings
from hpkern.recipes.mvt_ofml.task import MutualTask

CPU, CLASSES = torch.device("cpu"), 8


def median_seconds(call):
    call()
    return statistics.median(meters.loop_seconds(call, 1, CPU) for _ in range(3))


def main(batch_size=4):
    settings = Settings()
    resnet = create_resnet(settings.backbone, pretrained=False)
    network = create_network(settings, settings.variants()["full"], CLASSES, resnet)
    task = MutualTask(network, settings)
    optimizer = task.optimizer()
    images = torch.randint(256, (batch_size, 3, settings.size, settings.size), dtype=torch.uint8)
    labels = torch.rand(batch_size, CLASSES).softmax(1)

    def step(bfloat16):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=bfloat16):
            loss = task.training_step((images, labels))
        loss.backward()
        optimizer.step()

    print(meters.machine(CPU))
    print(f"step, fp32: {median_seconds(lambda: step(False)):.2f} s")
    print(f"peak resident: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
    print(f"step, bf16: {median_seconds(lambda: step(True)):.2f} s")
    inputs = task.eval().inputs(images)
    with torch.no_grad():
        for name, call in (
            ("all heads", network.heads),
            ("prediction", network),
            ("maps", network.maps),
        ):
            print(f"{name}: {median_seconds(lambda call=call: call(inputs)):.3f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
