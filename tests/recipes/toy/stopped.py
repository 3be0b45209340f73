"""The toy recipe, whose first process gets a SIGTERM in the seventh step."""

import os
import signal

import torch

from hpkern.cli.train import command
from tests.recipes.toy.train import Line


def after_step(task):
    if torch.distributed.get_rank() == 0 and task.step == 7:
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    Line.after_step = after_step
    command("tests.recipes.toy")()
