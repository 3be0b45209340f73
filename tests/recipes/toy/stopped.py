"""The toy recipe, whose first process gets a SIGTERM in the seventh step."""

import os
import signal

from hpkern.cli.train import command
from tests.recipes.toy.train import Line


def on_after_backward(task):
    if task.global_rank == 0 and task.global_step == 6:
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    Line.on_after_backward = on_after_backward
    command("tests.recipes.toy")()
