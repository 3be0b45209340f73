"""The few figures of a finished run that are stored."""

import json
from statistics import fmean

import numpy as np

from benchmarks.recipes import shifts


def figures_of(run, tuning):
    """Of a run that served to tune, only the validation errors are read."""
    recipe, results = read(run / "settings.json")["recipe"], read(run / "results.json")
    trainings = {
        path.parent.relative_to(run).as_posix(): training(read(path))
        for path in sorted(run.rglob("metrics.json"))
    }
    found = (TUNING if tuning else TESTS)[recipe](results, run)
    return {"trainings": trainings, "problems": results["problems"], **found}


def read(path):
    return json.loads(path.read_text())


def training(record):
    losses = [point["loss"] for point in record["history"]]
    last_loss = fmean(losses[-max(1, len(losses) // 10) :])
    return {"steps": record["steps"], "best_step": record["best_step"], "last_loss": last_loss}


def values(overall, names=("accuracy", "auc")):
    return {name: overall[name]["value"] for name in names}


def only_trial(results):
    (arm,) = results["arms"].values()
    return arm["splits"][0]


def transfer(results, run):
    return {"split": results["splits"][0], **values(only_trial(results)["scores"]["overall"])}


def mvt_ofml(results, run):
    ((_, model),) = results["models"].items()
    heads = {head: values(overall) for head, overall in model["heads"].items()}
    return {"heads": heads, **values(model["scores"]["overall"])}


def cam_audit(results, run):
    positive = results["network"]["positive"]
    scores = {"network": results["network"], **results["maps"]}
    return {
        "accuracy": results["network"]["overall"]["accuracy"],
        "f1": {name: each["per_class"][positive]["f1"]["value"] for name, each in scores.items()},
        "agreement": {mode: each["agreement"] for mode, each in results["maps"].items()},
        "localization": results["localization"]["all"],
    }


def stain_study(results, run):
    """For each pair, the AUC of each repeat at each site."""
    aucs = {name: np.round(pair["auc"], 4).tolist() for name, pair in results["pairs"].items()}
    return {"sites": results["data"]["test_sites"], "aucs": aucs}


def segmentation(results, run):
    keys = {"dice": "dice_over_seeds", "over_seeds": "gain_over_seeds", "over_subjects": "gain"}
    return pools(results, run, results["pools"], keys, shifts.changed_labels)


def registration(results, run):
    keys = {"dice": "dice_over_seeds", "over_seeds": "lead_over_seeds", "over_subjects": "lead"}
    before, *variants = results["variants"].items()
    found = pools(results, run, dict(variants), keys, shifts.changed_field)
    return {**found, "unregistered": before[1]["dice"]["value"]}


def pools(results, run, rows, keys, measure_shifts):
    names = [each["name"] for each in results["trainings"]]
    changes = dict(zip(names, measure_shifts(run, names), strict=True))
    return {
        "cases": results["cases"],
        "pools": {
            pool: {
                **{name: row[key] for name, key in keys.items()},
                "shift": [changes[name] for name in names if name.startswith(f"{pool}/")],
            }
            for pool, row in rows.items()
        },
    }


TESTS = {
    "transfer": transfer,
    "mvt-ofml": mvt_ofml,
    "cam-audit": cam_audit,
    "stain-study": stain_study,
    "segmentation": segmentation,
    "registration": registration,
}
TUNING = {
    "stain-study": stain_study,  # whose table holds the validation sites in place of the test sites
    "transfer": lambda results, _: {
        "errors": {f"{each['rate']:g}": each["error"] for each in only_trial(results)["tried"]}
    },
    "mvt-ofml": lambda results, _: {
        "errors": {name: each["validation_error"] for name, each in results["models"].items()}
    },
    "cam-audit": lambda results, _: {
        "errors": {"head": min(results["folds"][0]["curves"]["validation_loss"])}
    },
}
