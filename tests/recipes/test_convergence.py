"""Judging curves, stopping early, and the marks in a report."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpkern.recipes.reporting.page import Section, Table
from hpkern.recipes.reporting.problems import marked
from hpkern.recipes.runner import Plan, open_run
from hpkern.recipes.runner.convergence import diagnose, guessing_loss
from tests.recipes.toy import train as toy
from tests.recipes.toy.settings import Settings

pytestmark = pytest.mark.usefixtures("blank_plots")

TIME = np.linspace(0, 1, 100)
SETTLED = 0.2 + np.exp(-10 * TIME)
FALLING = 1.2 - 0.7 * TIME


@given(st.floats(1e-3, 1e3), st.sampled_from([0, -2]), st.integers(0, 2**32))
def test_the_verdict_holds_at_any_scale_and_sign_and_under_noise(scale, offset, seed):
    noise = np.random.default_rng(seed).uniform(-0.03, 0.03, 100)
    curves = {None: SETTLED, "not converged": FALLING, "blew up": SETTLED + (TIME > 0.7)}
    for problem, curve in curves.items():
        assert diagnose(scale * (curve + noise + offset)) == problem


def test_validation_decides_where_there_is_enough_of_it():
    assert diagnose(FALLING, [0.9, 0.5, 0.4, 0.5, 0.6]) is None
    assert diagnose(SETTLED, [0.9, 0.7, 0.6, 0.5, 0.4]) == "not converged"
    assert diagnose(SETTLED, [0.9, 0.4]) is None


def test_a_flat_loss_is_no_convergence_if_it_is_that_of_guessing():
    chance = guessing_loss([0, 0, 0, 1])
    assert chance == pytest.approx(-0.75 * math.log(0.75) - 0.25 * math.log(0.25))
    assert diagnose([0.55] * 100, chance_loss=chance) == "near chance"
    assert diagnose([0.35] * 100, chance_loss=chance) is None


@pytest.mark.parametrize("chance_loss", [None, 0.7])
def test_a_loss_that_explodes_at_once_and_stays_finite_blew_up(chance_loss):
    exploded = np.random.default_rng(0).lognormal(10, 1, 19)
    assert diagnose([0.7, *exploded], chance_loss=chance_loss) == "blew up"


def test_wandering_near_chance_is_no_blowing_up():
    assert diagnose(np.linspace(0.65, 0.78, 40), chance_loss=0.69) == "near chance"
    assert diagnose([*np.linspace(0.69, 0.3, 30), *[0.7] * 10], chance_loss=0.69) == "blew up"


@pytest.mark.parametrize("level", [1, -0.5])
def test_a_loss_that_never_fell_is_near_chance(level):
    assert diagnose(level + np.random.default_rng(0).normal(0, 0.02, 100)) == "near chance"


def test_the_best_validation_must_beat_guessing_too():
    assert diagnose(SETTLED, [2e3, 1e8, 1e5], chance_loss=1.1, stopped_early=True) == "near chance"
    assert diagnose(SETTLED, [0.5, 1e8, 1e5], chance_loss=1.1, stopped_early=True) is None
    assert diagnose(SETTLED, [0.99, 0.99], chance_error=1) == "near chance"


def test_an_overflow_counts_only_if_the_training_ends_in_it():
    assert diagnose([None, *SETTLED[:50], math.inf, *SETTLED[50:]]) is None
    assert diagnose([*SETTLED, None]) == "blew up"
    assert diagnose([1.0, 0.5]) == "not converged"


class Scripted(toy.Line):
    errors = (5, 4, 4.5, 3, 3, 3.5, 1, 1)

    def validation_step(self, batch):
        return [{"error": self.errors[self.step - 1]}]


@pytest.mark.parametrize(("patience", "steps", "best"), [(1, 3, 2), (2, 6, 4), (3, 8, 7)])
def test_a_training_stops_once_validation_stops_improving(patience, steps, best, tmp_path):
    settings = Settings(checkpoint_seconds=0, rate=0.01)
    plan = Plan(toy.Points(0, 4), 8, 4, 0, toy.Points(4, 1), 1, patience=patience)
    with open_run(settings, tmp_path, None) as run:
        record = run.fit("a", Scripted(settings), plan)
    assert (record["steps"], record["best_step"]) == (steps, best)
    assert (record["problem"] == "not converged") == (steps == 8)


def test_only_the_affected_rows_are_marked():
    problems = {"max/seed0": None, "max/seed1": "blew up", "max-bpca/seed0": None, "avg": None}
    table = Table(["Pool"], [["max"], ["max-bpca"], ["both"]], "", ["max", "max-bpca", problems])
    shown, advice = marked(Section("", [table]), problems).blocks
    assert [row[1] for row in shown.rows] == ["1 of 2 blew up", "", "1 of 4 blew up"]
    assert "Lower the learning rate" in advice
    assert marked(Section("", [table]), dict.fromkeys(problems)).blocks == [table]


def test_a_short_run_says_so_everywhere(tmp_path, capsys):
    results = toy.train(Settings(arms="a", rate=0.01), tmp_path)
    assert results["problems"] == {"a": "not converged"}
    assert "not converged" in capsys.readouterr().out
    assert (tmp_path / "report.html").read_text().count("<td>not converged</td>") == 2
