"""docs/results.md, from the stored figures: `python -m benchmarks.recipes.page`."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import jinja2
import numpy as np

from hpkern.metrics.intervals import t_interval

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks/results/recipes"
PAGE = ROOT / "docs/results.md"


def read(experiment):
    path = RESULTS / f"{experiment}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def by_arm(experiment):
    """The runs named ARM/foldN or ARM/seedN, by ARM and in the order of N."""
    arms = defaultdict(list)
    for name, run in sorted(read(experiment).items(), key=lambda item: item[0].split("/")[-1]):
        arms[name.rpartition("/")[0]].append(run)
    return arms


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"|{'|'.join(line)}|" for line in lines)


def listed(texts):
    *first, last = texts
    return f"{', '.join(first)} and {last}"


def interval(estimate, form="+.3f", scale=1):
    value, low, high = (estimate[key] for key in ("value", "low", "high"))
    text = f"{scale * value:{form}}"
    if low is not None and not np.isnan(low):
        text += f" ({scale * low:{form}}, {scale * high:{form}})"
    return text.replace("-", "−")


def warnings(problems, count):
    return ", ".join(f"{problems.count(each)}/{count} {each}" for each in dict.fromkeys(problems))


def classifiers(experiment):
    rows = []
    for name, runs in by_arm(experiment).items():
        trainings = [each for run in runs for each in run["trainings"].values()]
        problems = [each for run in runs for each in run["problems"].values()]
        rows.append(
            [
                name.replace(".tv_in1k/", " "),
                ", ".join(f"{run['accuracy']:.2f}" for run in runs),
                ", ".join(f"{run['auc']:.3f}" for run in runs),
                "/".join(
                    f"{fmean(t[key] for t in trainings):.0f}" for key in ("best_step", "steps")
                ),
                warnings(problems, len(runs)),
            ]
        )
    return table(["Model", "Accuracy, by fold", "AUC", "Best/last step", "Warning"], rows)


def pools(experiment, shift_form):
    run = read(experiment)["pools"]
    rows = []
    for pool, row in run["pools"].items():
        problems = [each for name, each in run["problems"].items() if name.startswith(f"{pool}/")]
        leads = [interval(row[key]) for key in ("over_seeds", "over_subjects")]
        rows.append(
            [
                pool,
                f"{row['dice']['value']:.3f}",
                *(leads if rows else ["", ""]),
                interval(t_interval(row["shift"]), shift_form),
                warnings(problems, len(row["shift"])),
            ]
        )
    header = ["Pool", "Dice", "Lead, over seeds", "Over subjects", "Shift", "Warning"]
    return table(header, rows)


def stain_study():
    run = read("stain-study")["monuseg"]
    aucs = {pair: np.mean(repeats, 0) for pair, repeats in run["aucs"].items()}
    rows = []
    for pair, by_site in aucs.items():
        baseline = "bc+identity" if pair.startswith(("hsv", "hed")) else "basic+identity"
        name = f"{pair}/repeat1"
        rows.append(
            [
                pair,
                f"{run['trainings'][name]['last_loss']:.2f}",
                f"{by_site.mean():.3f}",
                f"{by_site.min():.3f}",
                interval(t_interval(by_site - aucs[baseline])) if pair != baseline else "",
                run["problems"].get(name, ""),
            ]
        )
    return table(["Pair", "Loss", "AUC", "Worst site", "Gain, over sites", "Warning"], rows)


def stain_tuned(group, *names):
    """The group's mean AUC on the validation sites in each of these runs."""
    runs = read("stain-study-tuning")
    return listed(f"{np.mean(runs[name]['aucs'][f'{group}+identity']):.3f}" for name in names)


def stain_losses(group, *names):
    runs = read("stain-study-tuning")
    trainings = (runs[name]["trainings"][f"{group}+identity/repeat1"] for name in names)
    return listed(f"{each['last_loss']:.2f}" for each in trainings)


def tuned(experiment, *names):
    """The lowest validation error of each of these runs."""
    runs = read(f"{experiment}-tuning")
    return listed(f"{min(runs[name]['errors'].values()):.2f}" for name in names)


def splitters():
    rows = [
        [
            name,
            f"{100 * fmean(row['glas']):.1f}",
            interval(row["bias"], "+.1f", 100),
            interval(row["bias_beyond_best"], "+.2f", 100) if name != "best of 64 deals" else "",
            f"{100 * row['absolute_error']:.1f}",
        ]
        for name, row in read("splitters")["glas"]["splitters"].items()
    ]
    return table(["Folds", "GlaS, %", "Optimism", "Less the first row's", "Mean error"], rows)


def provenance():
    runs = [run for path in RESULTS.glob("*.json") for run in read(path.stem).values()]
    commits = ", ".join(sorted({run["commit"] for run in runs}))
    devices = ", ".join(sorted({run["machine"]["device"] for run in runs}))
    minutes = sum(run.get("cpu_seconds", 0) for run in runs) / 60
    return f"{minutes:.0f} minutes on one thread of an {devices}, at commits {commits}"


def page():
    text = Path(__file__).with_suffix(".md.j2").read_text()
    parts = read, classifiers, pools, stain_study, stain_tuned, stain_losses, tuned
    parts += splitters, provenance
    template = jinja2.Template(text, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return template.render({part.__name__: part for part in parts})


if __name__ == "__main__":
    PAGE.write_text(page())
