"""The smallest recipe that draws random numbers wherever a real one does."""

import torch
from torch import nn

from hpkern.recipes.reporting.page import Section, Table
from hpkern.recipes.runner import Plan, Task, open_run, seeded


class Points:
    def __init__(self, first, count, noise=0.0):
        self.first, self.count, self.noise = first, count, noise

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x = torch.tensor([(self.first + index) / 10])
        return x + self.noise * torch.randn(1), 2 * x - 1, self.first + index


class Line(Task):
    def __init__(self, settings):
        layers = nn.Linear(1, 8), nn.Dropout(0.2 * settings.dropout), nn.Linear(8, 1)
        super().__init__(nn.Sequential(*layers))
        self.rate = settings.rate

    def training_step(self, batch):
        return (self.network(batch[0]) - batch[1]).square().mean()

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), self.rate)

    def lr_factor(self, step):
        return 1 - step / self.steps

    def validation_step(self, batch):
        errors = (self.network(batch[0]) - batch[1]).abs()[:, 0]
        return [
            {"error": e, "id": i} for e, i in zip(errors.tolist(), batch[2].tolist(), strict=True)
        ]


def train(settings, out, splits=None):
    with open_run(settings, out, splits) as run:
        arms = {arm: _arm(run, settings, arm) for arm in settings.arms}
        return run.finish({"arms": arms}, sections)


def _arm(run, settings, arm):
    with seeded(settings.seed, ord(arm)):
        task = Line(settings)
    plan = Plan(Points(0, 10, 0.1), settings.steps, settings.batch_size, 0, Points(10, 3), 3)
    record = run.fit(arm, task, plan)
    test = run.cached(
        f"{arm}/test", lambda: run.evaluate(task, Points(13, 5), task.validation_step, 2)
    )
    return {"test": test, **{key: record[key] for key in ("history", "validation", "best_step")}}


def sections(results, folder):
    rows = [(arm, scores["best_step"]) for arm, scores in results["arms"].items()]
    return [Section("Summary", [Table(("Arm", "Step"), rows, trainings=[*results["arms"]])])]


if __name__ == "__main__":
    from hpkern.cli.train import command

    command("tests.recipes.toy")()
