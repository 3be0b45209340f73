import json
import shutil

import nibabel as nib
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
import torch

from hpkern.data.volumes import itk_fields, read_labels, read_volume, resample, write_volume
from hpkern.recipes.registration.trained import Registrar
from tests.commands import invoke
from tests.data.volume_samples import affine, centred, ct_phantom, head, itk_resample, noise, save
from tests.registration.pairs import bent

FILES = ["affine.txt", "field.nii.gz", "inverse_field.nii.gz", "overlay.png", "warped.nii.gz"]
GRIDS = {
    "plain": centred((32, 36, 30)),
    "oblique": centred((41, 29, 23), (20, -15, 35), (0.8, 1.3, 1.6)),
    "left-handed": centred((27, 40, 33), (80, 10, 0), (-1.2, 0.9, 1.1), (1, -2, 0.5)),
}


def save_head(path, grid, motion=None):
    """The image, and its labels beside it. `motion` changes only the header."""
    image, labels = (resample(each, grid).values for each in head())
    placement = grid.affine if motion is None else motion @ grid.affine
    return save(path, 900 * image, placement), save(
        path.with_name(f"seg_{path.name}"), 7 * labels, placement
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("register")
    for shift, subject in enumerate("abcde"):
        grid = centred((12, 14, 12), spacing=(2.5,) * 3, centre=(shift / 4, 0, 0))
        save_head(folder / "data" / subject / "t1.nii", grid)
    line = (
        "train registration --width 4 --steps 1 --validations 1 --passes 1 --align centres --data"
    )
    result = invoke(line, folder / "data", "--out", folder / "run")
    assert result.exit_code == 0, result.output
    return folder / "run"


@pytest.fixture
def pair(tmp_path):
    return [save_head(tmp_path / f"{name}.nii", GRIDS["plain"])[0] for name in ("moving", "fixed")]


@pytest.fixture(
    scope="module",
    params=[("oblique", "oblique"), ("left-handed", "oblique"), ("plain", "left-handed")],
    ids="-to-".join,
)
def registered(request, tmp_path_factory):
    """A folder with a bent and displaced pair, their labels, and the result in out/."""
    folder, (moving_grid, fixed_grid) = (
        tmp_path_factory.mktemp("pair"),
        map(GRIDS.get, request.param),
    )
    motion = affine((8, 0, -5), origin=(40, 3, -20))
    moving, labels = save_head(folder / "moving.nii.gz", moving_grid, motion)
    fixed, _ = save_head(folder / "fixed.nii.gz", fixed_grid)
    save(fixed, 900 * resample(bent()[1], fixed_grid).values, fixed_grid.affine)
    succeed("register", moving, fixed, "--labels", labels, "--out", folder / "out")
    line = "apply --inverse --labels"
    succeed(line, folder / "out", folder / "seg_fixed.nii.gz", "--out", folder / "back.nii.gz")
    return folder


def succeed(line, *more):
    result = invoke(line, *more)
    assert result.exit_code == 0, result.output
    return result


def test_itk_applies_both_fields_with_the_same_results(registered):
    moving, fixed, out = (registered / name for name in ("moving.nii.gz", "fixed.nii.gz", "out"))
    warped, target = read_volume(out / "warped.nii.gz"), read_volume(fixed)
    assert warped.grid.matches(target.grid)
    assert np.corrcoef(warped.values.flatten(), target.values.flatten())[0, 1] > 0.98
    by_itk = itk_resample(moving, fixed, out / "field.nii.gz")
    torch.testing.assert_close(warped.values, by_itk, rtol=0, atol=0.02)
    by_itk = itk_resample(registered / "seg_moving.nii.gz", fixed, out / "field.nii.gz", True)
    assert read_labels(out / "warped_labels.nii.gz").values.equal(by_itk)
    by_itk = itk_resample(
        registered / "seg_fixed.nii.gz", moving, out / "inverse_field.nii.gz", True
    )
    assert read_labels(registered / "back.nii.gz").values.equal(by_itk)


def test_ants_applies_both_fields_with_no_differing_voxel(registered):
    ants = pytest.importorskip("ants")
    for labels, like, field, ours in [
        ("seg_moving", "fixed", "field", "out/warped_labels"),
        ("seg_fixed", "moving", "inverse_field", "back"),
    ]:
        like, labels, ours = (
            ants.image_read(f"{registered / name}.nii.gz") for name in (like, labels, ours)
        )
        transform = f"{registered}/out/{field}.nii.gz"
        by_ants = ants.apply_transforms(like, labels, [transform], "nearestNeighbor")
        assert ours.numpy().any() and np.array_equal(by_ants.numpy(), ours.numpy())


def test_a_point_comes_back_through_both_fields(registered):
    there, back = (
        sitk.DisplacementFieldTransform(
            sitk.ReadImage(registered / "out" / name, sitk.sitkVectorFloat64)
        )
        for name in FILES[1:3]
    )
    points = np.random.default_rng(0).uniform(-8, 8, (200, 3))
    returned = [back.TransformPoint(there.TransformPoint(each)) for each in points]
    assert np.linalg.norm(returned - points, axis=1).mean() < 0.1


def test_apply_repeats_the_result_and_takes_any_grid(registered, tmp_path):
    out, target = registered / "out", ("--overwrite", "--out", tmp_path / "a.nii")
    succeed("apply", out, registered / "moving.nii.gz", *target)
    warped = read_volume(out / "warped.nii.gz").values
    assert read_volume(tmp_path / "a.nii").values.equal(warped)
    moving = read_volume(registered / "moving.nii.gz")
    write_volume(tmp_path / "turned.nrrd", resample(moving, moving.grid.canonical()))
    succeed("apply", out, tmp_path / "turned.nrrd", *target)
    torch.testing.assert_close(read_volume(tmp_path / "a.nii").values, warped, rtol=0, atol=0.02)


def test_apply_names_what_was_probably_meant(registered, tmp_path):
    out, target = registered / "out", ("--out", tmp_path / "a.nii")
    assert "pass --inverse" in invoke("apply", out, registered / "fixed.nii.gz", *target).stderr
    assert (
        "no field.nii.gz" in invoke("apply", tmp_path, registered / "fixed.nii.gz", *target).stderr
    )
    assert (
        "whole numbers"
        in invoke("apply --labels", out, registered / "moving.nii.gz", *target).stderr
    )
    assert not (tmp_path / "a.nii").exists()


def test_apply_does_not_blend_labels_unless_told_to(registered, tmp_path):
    arguments = registered / "out", registered / "seg_moving.nii.gz", "--out"
    succeed("apply", *arguments, tmp_path / "labels.nii")
    expected = read_labels(registered / "out/warped_labels.nii.gz").values
    assert read_labels(tmp_path / "labels.nii").values.equal(expected)
    succeed("apply --no-labels", *arguments, tmp_path / "blended.nii")
    assert read_volume(tmp_path / "blended.nii").values.frac().any()


def test_apply_refuses_the_wrong_direction_where_the_images_overlap(tmp_path):
    moving, fixed = (
        save_head(tmp_path / f"{name}.nii", GRIDS[name])[0] for name in GRIDS if name != "oblique"
    )
    succeed("register --align headers", moving, fixed, "--out", tmp_path)
    target = "--out", tmp_path / "a.nii"
    assert "pass --inverse" in invoke("apply", tmp_path, fixed, *target).stderr
    assert "leave out --inverse" in invoke("apply --inverse", tmp_path, moving, *target).stderr


@pytest.mark.parametrize("kind", ["rigid", "affine"])
def test_the_affine_file_is_the_transform_of_a_run_that_stops_early(tmp_path, kind):
    motion = affine((0, 25, 0), origin=(100, 0, 0))
    moving, labels = save_head(tmp_path / "moving.nii", GRIDS["oblique"], motion)
    fixed, truth = save_head(tmp_path / "fixed.nii", GRIDS["left-handed"])
    out = tmp_path / "out"
    arguments = moving, fixed, "--labels", labels, "--fixed-labels", truth, "--out", out
    headers, found, total, _ = succeed(
        f"register --transform {kind}", *arguments
    ).stdout.splitlines()
    assert headers.startswith("headers") and "Dice 0.000" in headers
    assert found.startswith(kind) and "similarity 0.9" in found and "turns by 25" in found
    assert float(total.removeprefix("Mean Dice: ")) > 0.88
    by_itk = sitk.Resample(
        *map(sitk.ReadImage, (moving, fixed)), sitk.ReadTransform(out / "affine.txt")
    )
    warped = read_volume(out / "warped.nii.gz").values
    np.testing.assert_allclose(sitk.GetArrayFromImage(by_itk).T, warped, atol=0.02)
    assert np.asarray(PIL.Image.open(out / "overlay.png")).std() > 20


def test_where_a_ct_has_no_data_the_result_is_air(tmp_path):
    ct, _ = ct_phantom()
    write_volume(tmp_path / "fixed.nii", ct)
    write_volume(tmp_path / "moving.nii", resample(ct, ct.grid.with_shape((24, 24, 12))))
    succeed(
        "register --align headers",
        tmp_path / "moving.nii",
        tmp_path / "fixed.nii",
        "--out",
        tmp_path,
    )
    assert read_volume(tmp_path / "warped.nii.gz").values[:, :, :2].max() < -980


def test_masks_are_read_on_their_images_grids(tmp_path, pair):
    image = read_volume(pair[0])
    mask = torch.ones(image.grid.shape, dtype=torch.uint8)
    mask[:14] = 0
    write_volume(tmp_path / "mask.nii", image.with_values(mask))
    write_volume(pair[0], image.with_values(image.values.where(mask > 0, image.values.roll(3, 1))))
    succeed("register", *pair, "--moving-mask", tmp_path / "mask.nii", "--out", tmp_path)
    assert (
        np.abs(
            nib.load(tmp_path / "field.nii.gz").get_fdata()[(mask * image.values > 90).numpy()]
        ).mean()
        < 0.15
    )


@pytest.mark.parametrize("name", GRIDS)
def test_the_result_is_what_the_network_meant(run, tmp_path, monkeypatch, name):
    def displacement(self, moving, fixed):
        return torch.tensor([1.0, 0, -2]).view(1, 3, 1, 1, 1).expand(1, 3, *fixed.shape[2:])

    monkeypatch.setattr(Registrar, "displacement", displacement)
    image, _ = save_head(tmp_path / "a.nii", GRIDS[name])
    assert (
        invoke(
            "register --no-refine --align headers", run, image, image, "--out", tmp_path
        ).exit_code
        == 0
    )
    axes = GRIDS[name].canonical().with_spacing([2.5] * 3).affine[:3, :3]
    vectors = nib.load(tmp_path / "field.nii.gz").get_fdata()
    assert np.allclose(vectors, axes @ [1, 0, -2] * [-1, -1, 1], atol=1e-4)


def test_a_wrong_network_changes_nothing(run, tmp_path, pair, monkeypatch):
    def displacement(self, moving, fixed):
        return torch.randn(1, 3, *fixed.shape[2:])

    monkeypatch.setattr(Registrar, "displacement", displacement)
    assert "dropped" in succeed("register", run, *pair, "--out", tmp_path / "with").stdout
    succeed("register", *pair, "--out", tmp_path / "without")
    fields = [(tmp_path / each / "field.nii.gz").read_bytes() for each in ("with", "without")]
    assert fields[0] == fields[1]


@pytest.mark.parametrize("shape", [(1, 1, 2), (33, 35, 1), (3, 50, 7)])
def test_any_size_works(run, tmp_path, shape):
    image = save(tmp_path / "a.nii", noise(centred(shape)).values)
    result = invoke("register --align centres --any-size", run, image, image, "--out", tmp_path)
    assert result.exit_code == 0, result.output
    warped = read_volume(tmp_path / "warped.nii.gz")
    by_itk = itk_resample(image, image, tmp_path / "field.nii.gz")
    torch.testing.assert_close(warped.values, by_itk, rtol=0, atol=1e-4)
    vectors = nib.load(tmp_path / "field.nii.gz").get_fdata()
    assert not vectors[..., np.equal(shape, 1)].any()
    succeed("apply", tmp_path, image, "--out", tmp_path / "again.nii")
    assert read_volume(tmp_path / "again.nii").values.equal(warped.values)


@pytest.mark.parametrize("scale", [0.3, 3])
def test_a_pair_unlike_the_training_data_in_size_gets_no_network(run, tmp_path, pair, scale):
    other, _ = save_head(tmp_path / "other.nii", GRIDS["plain"], affine(spacing=[scale] * 3))
    out = ("--overwrite", "--out", tmp_path / "out")
    refused = invoke("register --no-refine", run, other, other, *out)
    assert f"35 mm long, but these are {36 * scale:.3g}" in refused.stderr
    assert refused.exit_code == 1 and not (tmp_path / "out").exists()
    with pytest.warns(UserWarning, match="so it is not used"):
        assert "network" not in succeed("register --align headers", run, other, other, *out).stdout
    succeed("register --no-refine --align headers --any-size", run, other, other, *out)
    succeed("register --no-refine --align headers", run, other, pair[1], *out)


@pytest.mark.parametrize("shape", [None, [12, 14, 12]])
def test_a_run_from_version_0_2_0_is_judged_by_its_box_unless_that_was_set(run, tmp_path, shape):
    old = shutil.copytree(run, tmp_path / "old")
    paths = old / "results.json", old / "settings.json"
    results, header = (json.loads(path.read_text()) for path in paths)
    del results["lengths"]
    header["settings"]["shape"] = shape
    for path, content in zip(paths, (results, header), strict=True):
        path.write_text(json.dumps(content))
    large, _ = save_head(tmp_path / "large.nii", GRIDS["plain"], affine(spacing=[3] * 3))
    result = invoke(
        "register --no-refine --align headers", old, large, large, "--out", tmp_path / "out"
    )
    assert result.exit_code == 0 if shape else "35 mm long" in result.stderr


def test_results_are_replaced_only_on_request_and_as_a_whole(tmp_path, pair, monkeypatch):
    out = tmp_path / "out"
    arguments = ("register --align headers", *pair, "--out", out)
    assert invoke(*arguments, "--labels", tmp_path / "seg_moving.nii").exit_code == 0
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert "--overwrite" in invoke(*arguments).stderr
    chained = invoke("register --overwrite", out / "warped.nii.gz", pair[1], "--out", out)
    assert "one of the inputs" in chained.stderr

    def fail(*_):
        raise OSError("no space left")

    with monkeypatch.context() as patch:
        patch.setattr(itk_fields, "write_field", fail)
        assert invoke(*arguments, "--overwrite").exit_code == 1
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert invoke(*arguments, "--overwrite").exit_code == 0
    assert sorted(path.name for path in out.iterdir()) == FILES


def test_bad_input_is_refused_with_its_cause(run, tmp_path, pair):
    moving, fixed = pair
    values, sheared = noise(GRIDS["plain"]).values, np.eye(4)
    sheared[0, 1] = 0.3
    cases = {
        "not roughly aligned": (run, save(tmp_path / "noise.nii", values), fixed),
        "blank": (run, moving, save(tmp_path / "blank.nii", 0 * values)),
        "right angles": (run, save(tmp_path / "sheared.nii", values, sheared), fixed),
        "past the limit": (
            *(run, moving, save(tmp_path / "vast.nii", values, affine(spacing=[99] * 3))),
            *("--align", "centres"),
        ),
        "different grids": (run, *pair, "--labels", save(tmp_path / "seg.nii")),
        "needs --labels": (run, *pair, "--fixed-labels", tmp_path / "seg_fixed.nii"),
        "'nothing'": (run, *pair, "--model", "nothing"),
        "need a run": (*pair, "--no-refine"),
        "leave out the run": (run, *pair, "--transform", "rigid"),
        "got 1 paths": (moving,),
        "do not overlap": (
            save(tmp_path / "far.nii", values, affine(origin=[99] * 3)),
            fixed,
            "--align",
            "headers",
        ),
        "no such file": (run, tmp_path / "absent.nii", fixed),
    }
    for cause, arguments in cases.items():
        result = invoke("register", *arguments, "--out", tmp_path / "out")
        assert result.exit_code == 1 and cause in result.stderr, result.output
    assert not (tmp_path / "out").exists()
    assert "must be a folder" in invoke("register", run, *pair, "--out", fixed).stderr
