"""The stain study, on drawn nuclei that each site tints in its own way."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import special
from sklearn.metrics import roc_auc_score

from hpkern import stain
from hpkern.data.images import read_image
from hpkern.data.scratch import Scratch
from hpkern.recipes.runner.training import Training
from hpkern.recipes.stain_study import scoring
from hpkern.recipes.stain_study.normalizing import Normalizers
from hpkern.recipes.stain_study.settings import Pair, Settings
from hpkern.recipes.stain_study.sites import Sites
from hpkern.recipes.stain_study.train import PatchTask, train
from tests.commands import invoke

# The run that the tests share is made before this applies, so its plots are drawn.
pytestmark = pytest.mark.usefixtures("blank_plots")

ODD = "=<b>$x^$"
TINTS = {"home": (1, 1, 1), "away": (0.75, 0.9, 1), ODD: (1, 0.7, 0.7)}
PAIRS = "basic+identity,hed-light+identity,basic+macenko,basic+network"
TINY = {"patch_size": 16, "width": 2, "batch_size": 16, "test_patches": 16, "repeats": 2}
TINY |= {"steps": 12, "network_width": 1, "network_steps": 2}


def draw(path, seed, tint=(1, 1, 1), nuclei=0.4):
    random = np.random.default_rng(seed)
    mask = np.kron(random.random((3, 4)) < nuclei, np.ones((16, 16))) > 0
    colours = np.where(mask[..., None], (90, 70, 150), (205, 120, 170)) * tint
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((colours + random.normal(0, 3, colours.shape)).astype(np.uint8)).save(path)
    return mask


def table(folder, rows, header=("path", "label", "site", "group")):
    with (folder / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header[: len(rows[0])], *rows])
    return folder / "data.csv"


def labelled(folder, *rows):
    for seed, (name, *_) in enumerate(rows):
        draw(folder / name, seed)
    return table(folder, rows)


def settings(data, **changes):
    return Settings.combine(data=data, **{**TINY, "pairs": PAIRS, **changes})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("masks"), []
    for seed, site in enumerate(["home", "home", "away", ODD]):
        mask = draw(folder / f"{seed}.png", seed, TINTS[site])
        Image.fromarray(mask).save(folder / f"{seed}_mask.png")
        rows.append((f"{seed}.png", f"{seed}_mask.png", site))
    return table(folder, rows, ("path", "mask", "site"))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in TINY.items())
    result = invoke(f"train stain-study --pairs {PAIRS} {flags} --data", data, "--out", out)
    assert result.exit_code == 0, result.output
    return out


@pytest.fixture(scope="module")
def results(run):
    return json.loads((run / "results.json").read_text())


def test_each_pair_learns_and_is_scored_at_each_other_site(data, run, results):
    assert results["data"]["train_sites"] == ["home"]
    assert results["data"]["test_sites"] == [ODD, "away"]
    assert list(results["pairs"]) == PAIRS.split(",")
    places, pair = Sites(settings(data)).test, results["pairs"]["basic+identity"]
    logits = torch.load(run / "basic+identity/repeat2/test.pt").numpy()
    away = places[:, 0] == 1
    assert pair["auc"][1][1] == pytest.approx(
        roc_auc_score(places[away, 3], np.diff(logits[away].astype(float))[:, 0])
    )
    assert pair["over_repeats"]["value"] > 0.7 and pair["training_seconds"] > 0
    assert sum(each["rank"]["average"] for each in results["pairs"].values()) == 1 + 2 + 3 + 4


def test_the_report_and_the_table_keep_names_as_text(run, results):
    page = (run / "report.html").read_text()
    for words in "Global rank", "Does colour augmentation help?", "ms a megapixel", "confounded":
        assert words in page
    assert "&lt;b&gt;" in page and ODD not in page
    rows = list(csv.DictReader((run / "auc.csv").read_text().splitlines()))
    assert len(rows) == 4 * 2 * 2 and rows[0]["site"] == f"'{ODD}"
    assert float(rows[0]["auc"]) == results["pairs"]["basic+identity"]["auc"][0][0]


def test_templates_come_from_the_training_sites_alone(data, run, results):
    home = [read_image(data.parent / f"{number}.png") for number in (0, 1)]
    saved = stain.Normalizer.from_state_dict(torch.load(run / "normalizers/macenko.pt"))
    assert np.array_equal(saved.template, stain.Macenko().fit(home).template)
    assert saved.source is None
    regions = Normalizers(settings(data), Sites(settings(data))).network_patches.regions
    assert np.array_equal(torch.stack(regions).movedim(1, -1), home)
    spreads = {name: each["spread"] for name, each in results["normalizers"].items()}
    assert spreads["macenko"] < 0.8 * spreads["identity"]


def test_the_normalize_command_loads_the_trained_network(data, run, tmp_path):
    saved, image = run / "normalizers/network.pt", data.parent / "2.png"
    result = invoke("stain normalize", image, "--load", saved, "--out", tmp_path)
    assert result.exit_code == 0, result.output
    network = stain.Normalizer.from_state_dict(torch.load(saved))
    assert np.array_equal(read_image(tmp_path / "2.png"), network(read_image(image)))


def test_it_resumes_pair_by_pair(data, run, results, tmp_path, monkeypatch):
    out = shutil.copytree(run, tmp_path / "run")
    (out / "results.json").unlink()
    shutil.rmtree(out / "basic+network")
    trained, original = [], Training.run
    monkeypatch.setattr(
        Training, "run", lambda self, *more: trained.append(self.name) or original(self, *more)
    )
    resumed = train(settings(data), out)
    assert trained == ["basic+network/repeat1", "basic+network/repeat2"]
    for name, pair in results["pairs"].items():
        assert resumed["pairs"][name]["auc"] == pair["auc"]


def test_a_changed_mask_changes_the_fingerprint(data, tmp_path):
    copy = shutil.copytree(data.parent, tmp_path / "copy") / data.name
    assert Sites(settings(copy)).describe() == Sites(settings(data)).describe()
    shutil.copy(copy.parent / "0_mask.png", copy.parent / "2_mask.png")
    assert Sites(settings(copy)).describe() != Sites(settings(data)).describe()


def test_class_folders_with_a_timm_model_and_a_ranking_over_tasks(run, tmp_path):
    for seed in range(12):
        site, label = ("home", "away")[seed // 6], seed % 3
        draw(tmp_path / f"data/{site}/class{label}/{seed}.png", seed, nuclei=0.2 + 0.3 * label)
    chosen = {"pairs": "basic+identity,basic+macenko", "repeats": 1, "steps": 2}
    chosen |= {"sites": "outer-folder", "model": "test_resnet", "other_tasks": [run]}
    results = train(settings(tmp_path / "data", **chosen), tmp_path / "run")
    assert results["data"]["classes"] == ["class0", "class1", "class2"]
    assert results["over_tasks"]["tasks"] == ["this study", run.name]
    theirs = json.loads((run / "results.json").read_text())["problems"]
    name = f"{next(iter(results['pairs']))}/repeat1"
    assert f"{run.name}/{name} ({theirs[name]})" in results["over_tasks"]["problems"]
    theirs = json.loads((run / "results.json").read_text())["pairs"]
    for name, pair in results["over_tasks"]["pairs"].items():
        means = [np.mean(each[name]["auc"]) for each in (results["pairs"], theirs)]
        assert pair["auc"] == pytest.approx(means)
    with pytest.raises(ValueError, match=r"lacks the pairs bc\+lut"):
        train(settings(tmp_path / "data", pairs="bc+lut", other_tasks=[run]), tmp_path / "other")


def test_several_classes_get_the_weighted_auc_of_whole_images(tmp_path):
    rows = [(f"{n}.png", "abc"[n % 3], "home") for n in range(3)]
    rows += [(f"{n}.png", label, "away") for n, label in enumerate("aaaabbc", 3)]
    sites = Sites(settings(labelled(tmp_path, *rows), train_sites="home"))
    logits = np.random.default_rng(0).normal(size=(7, 12, 3))
    chances = special.softmax(logits.mean(1), 1)
    expected = roc_auc_score(list("aaaabbc"), chances, multi_class="ovr", average="weighted")
    assert scoring.site_aucs(sites, logits.reshape(-1, 3)) == [pytest.approx(expected)]


def test_a_verdict_needs_the_repeats_and_the_sites_to_agree():
    base = np.random.default_rng(0).normal(0.8, 0.001, (5, 3, 6))
    by_repeat = np.array([[0.15], [0.0], [0.0]])
    names = ("basic", "bc", "hsv-light", "hed-light", "hed-strong")
    changes = (-0.2, 0, 0.05, by_repeat, -0.05)
    aucs = {Pair(n, "identity"): b + c for n, b, c in zip(names, base, changes, strict=True)}
    pooled, *effects = scoring.augmentation_effects(aucs)
    assert {each["baseline"] for each in effects} == {"bc+identity"}
    assert [each["verdict"] for each in effects] == ["helps", "unclear", "hurts"]
    assert pooled["over_sites"]["value"] == pytest.approx(0.05 / 3, abs=0.002)
    for part, verdict in (np.s_[:, :1], "helps at this site"), (np.s_[:1], "needs two repeats"):
        fewer = {pair: each[part] for pair, each in aucs.items()}
        assert scoring.augmentation_effects(fewer)[1]["verdict"] == verdict


def test_a_diverged_training_counts_as_chance(data, tmp_path):
    results = train(settings(data, pairs="basic+identity", repeats=1, learning_rate=1e30), tmp_path)
    assert results["pairs"]["basic+identity"]["auc"] == [[0.5, 0.5]]
    assert "basic+identity/repeat1 diverged" in (tmp_path / "report.html").read_text()


def test_many_training_images_share_a_bounded_number_of_places(data, monkeypatch):
    monkeypatch.setattr("hpkern.recipes.stain_study.sites._ALL_TRAINING_PATCHES", 100)
    assert len(Sites(settings(data)).train) == 100


def test_the_tiles_of_a_slide_share_one_map_and_glass_survives(tmp_path):
    rows = [(f"{n}.png", "ab"[n % 2], ("home", "away")[n > 1], f"slide{n // 2}") for n in range(6)]
    path = labelled(tmp_path, *rows)
    for name in "4.png", "5.png":
        Image.new("RGB", (20, 20), "white").save(tmp_path / name)
    chosen = settings(path, pairs="basic+reinhard", train_sites="home")
    images, _ = Normalizers(chosen, Sites(chosen)).apply("reinhard", torch.device("cpu"))
    tiles = [read_image(tmp_path / f"{n}.png") for n in range(4)]
    expected = stain.Reinhard().fit(tiles[:2]).fit_source(tiles[2:])(tiles[2])
    assert np.array_equal(images.read(0).permute(1, 2, 0), expected)
    assert images.read(2).min() == 255


def test_images_that_are_not_h_and_e_are_named(tmp_path):
    rows = [(f"{n}.png", "ab"[n % 2], "home" if n < 2 else "away") for n in range(4)]
    chosen = settings(labelled(tmp_path, *rows), pairs="basic+macenko", train_sites="home")
    Image.new("RGB", (20, 20), (140, 95, 60)).save(tmp_path / "3.png")
    sites = Sites(chosen)
    Normalizers(chosen, sites).apply("macenko", torch.device("cpu"))
    assert sites.notes == ["macenko left images unchanged that do not look like H&E: 3.png."]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("{label}/{site}/{n}.png", "inner-folder"),
        ("{label}/TCGA-{site}-A00{n}-01Z.png", "auto"),
        ("{label}/{n}_CRC-Prim-HE-{site}_001.tif_Row_1_Col_1.png", "auto"),
    ],
)
def test_sites_come_from_folders_and_names(tmp_path, name, source):
    for n, (site, label) in enumerate(zip("1122234", "ababcca", strict=True)):
        draw(tmp_path / name.format(n=n, site=f"0{site}", label=label), n)
    sites = Sites(settings(tmp_path, sites=source))
    assert (sites.train_sites, sites.test_sites) == (["02"], ["01"])
    assert sites.notes == ["Not tested, as an AUC needs two classes: 03, 04."]
    sites = Sites(settings(tmp_path, sites=source, train_sites="01"))
    assert sites.classes == ["a", "b"] and len(np.unique(sites.test[:, 0])) == 2
    assert "no training site has them: c." in sites.notes[-1]


@pytest.mark.parametrize(
    ("sites", "changes", "message"),
    [
        (["", "", "", ""], {}, "no site for its images.*columns path, site"),
        (["x", "x", "y", ""], {}, "no site for 3.png"),
        (["x", "x", "X", "X"], {}, "spells one site as both"),
        (["x", "x", "x", "x"], {}, "no site is left to test on"),
        (["x", "x", "y", "y"], {"train_sites": "z"}, "got 'z'; the sites are x, y"),
        (["x", "y", "x", "y"], {}, "training needs two classes"),
        (["x", "x", "x", "y"], {}, "an AUC needs two"),
        (["x", "x", "y", "y"], {"patch_size": 50}, "0.png is 64×48"),
        (["x", "x", "y", "y"], {"model": "resnet19"}, "timm model.*'resnet19'"),
        (["x", "x", "y", "y"], {"pretrained": True}, "needs a timm --model"),
        (["x", "x", "y", "y"], {"pairs": "hed-light+grayscale"}, "grayscale goes only with"),
    ],
)
def test_bad_input_is_named_and_leaves_no_folder(tmp_path, sites, changes, message):
    path = labelled(tmp_path, *((f"{n}.png", "ab"[n % 2], site) for n, site in enumerate(sites)))
    with pytest.raises(ValueError, match=message):
        train(settings(path, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("shared", ["patient", "image"])
def test_nothing_is_in_both_training_and_test(tmp_path, shared):
    patients = "pqpr" if shared == "patient" else "pqrs"
    path = labelled(tmp_path, *((f"{n}.png", "ab"[n % 2], n // 2, patients[n]) for n in range(4)))
    if shared == "image":
        shutil.copy(tmp_path / "0.png", tmp_path / "2.png")
    with pytest.raises(ValueError, match=r"0.png \(site 0\) and 2.png \(site 1\)"):
        Sites(settings(path))


def test_masks_in_folders_are_never_a_class(tmp_path):
    for seed, site in enumerate("xy"):
        for image, mask in (
            (f"right/images/{site}/0.png", f"right/masks/{site}/0.png"),
            (f"wrong/{site}/images/0.png", f"wrong/{site}/masks/0.png"),
        ):
            (tmp_path / mask).parent.mkdir(parents=True)
            Image.fromarray(draw(tmp_path / image, seed)).save(tmp_path / mask)
    assert Sites(settings(tmp_path / "right", sites="outer-folder")).from_masks
    with pytest.raises(ValueError, match="look like masks"):
        Sites(settings(tmp_path / "wrong", sites="outer-folder"))


def test_grayscale_is_paired_only_with_groups_without_colour_jitter():
    chosen = Settings(augmentations="bc,hed-light", normalizers="grayscale,lut").chosen_pairs
    assert list(map(str, chosen)) == ["bc+grayscale", "bc+lut", "hed-light+lut"]
    assert len(Settings.combine("paper").chosen_pairs) == 4 * 7 + 3
    with pytest.raises(ValueError, match="grayscale goes only with"):
        Settings(augmentations="hed-light", normalizers="grayscale,lut")


def test_too_little_temporary_space_is_refused_at_the_start(data, tmp_path, monkeypatch):
    one_copy = 4 * 48 * 64 * 3
    monkeypatch.setattr(Scratch, "free_bytes", staticmethod(lambda: 3 * one_copy - 1))
    with pytest.raises(OSError, match="TMPDIR"):
        train(settings(data), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert Sites(settings(data, pairs="basic+macenko")).normalized_bytes == one_copy


@pytest.mark.parametrize(
    ("run_format", "given", "rate"), [(2, None, 1e-3), (1, None, 1e-2), (1, 0.5, 0.5)]
)
def test_a_run_keeps_the_default_rate_that_it_began_with(run_format, given, rate):
    task = PatchTask(Settings(width=1, learning_rate=given), 2, run_format=run_format)
    assert task.optimizer().defaults["lr"] == rate
