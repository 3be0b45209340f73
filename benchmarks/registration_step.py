"""Time and peak memory of the recipe's training step on whole volumes, on a Linux CPU.

python benchmarks/registration_step.py DATA [PRESET]
"""

import resource
import sys
import time
from pathlib import Path

from hpkern.recipes.registration import data as cases
from hpkern.recipes.registration import pairs
from hpkern.recipes.registration.settings import Settings
from hpkern.recipes.registration.task import Registration

if __name__ == "__main__":
    folder, *preset = sys.argv[1:]
    settings = Settings.combine(*preset, data=Path(folder), validation_share=0, test_share=0)
    data = cases.load(settings)
    stream = pairs.TrainingPairs(pairs.training_cases(data, None), data, settings, settings.seed)
    task = Registration(settings, data, "bpca", stream.steps_per_epoch)
    optimizer = task.optimizer()
    for step in range(2):
        pair = pairs.Pair(*(each[None] for each in stream[step]))
        begin = time.perf_counter()
        optimizer.zero_grad()
        task.training_step(pair).backward()
        optimizer.step()
        seconds = time.perf_counter() - begin
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{data.placement.shape}: {seconds:.1f} s, peak {peak:.1f} GiB", flush=True)
