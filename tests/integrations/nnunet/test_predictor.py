"""`Predictor` beside `nnUNetPredictor`."""

import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpkern import functional as HF
from hpkern.integrations import nnunet
from hpkern.nn.acceleration.layers import Accelerated
from tests.integrations.nnunet import tiny

FINE, THICK_SLICES = (0.9, 0.7, 0.8), (1.0, 3.5, 0.7)
BY_TORCH = {
    "resampling_fn_probabilities": "resample_torch_fornnunet",
    "resampling_fn_probabilities_kwargs": {"force_separate_z": None},
}


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, kernel = [], HF.resize_argmax
    monkeypatch.setattr(HF, "resize_argmax", lambda *given: calls.append(given) or kernel(*given))
    return calls


def both(folder, image, spacing, probabilities=False, **options):
    """Our result and nnU-Net's."""
    return [
        tiny.predictor(folder, kind, **options).predict_single_npy_array(
            image, {"spacing": spacing}, save_or_return_probabilities=probabilities
        )
        for kind in (nnunet.Predictor, tiny.nnUNetPredictor)
    ]


@pytest.mark.parametrize(
    ("plans", "labels", "spacing"),
    [
        pytest.param({}, tiny.CLASSES, (1, 1, 1), id="no resampling"),
        pytest.param({}, tiny.WITH_IGNORE, (0.3, 0.4, 0.5), id="smaller than a patch"),
        pytest.param({"residual": True}, tiny.REGIONS, FINE, id="regions"),
        pytest.param({"transpose": (2, 0, 1)}, tiny.CLASSES, THICK_SLICES, id="thick slices"),
        pytest.param({"dims": 2}, tiny.CLASSES, FINE, id="2D"),
    ],
)
def test_labels_agree(plans, labels, spacing, tmp_path, kernel_calls):
    folder = tiny.model_folder(tmp_path, tiny.plans(**plans), tiny.dataset(labels))
    image = tiny.scan((9, 8, 30) if spacing == THICK_SLICES else (11, 20, 22))
    tiny.assert_agree(*both(folder, image[None], spacing))
    assert len(kernel_calls) == 1


@pytest.mark.parametrize("labels", [tiny.CLASSES, tiny.REGIONS])
def test_probabilities_agree_over_folds_and_mirror_images(labels, tmp_path):
    tiny.model_folder(tmp_path, tiny.plans(), tiny.dataset(labels), (0, 3), mirrored=(0, 1, 2))
    ours, theirs = both(
        tmp_path, tiny.scan((8, 5, 30))[None], THICK_SLICES, True, use_gaussian=False
    )
    tiny.assert_agree(ours[0], theirs[0])
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-3, strict=True)


@pytest.mark.parametrize("resampler", [{}, BY_TORCH], ids=["scipy", "torch"])
@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 2))
def test_an_anisotropic_axis_takes_the_same_slices(resampler, slices, new_slices, axis):
    from hpkern.integrations.nnunet import export

    shape, size, spacing = [3, 3, 3], [5, 5, 5], [1, 1, 1]
    shape[axis], size[axis], spacing[axis] = slices, new_slices, 4
    arguments = torch.randn(3, *shape), size, spacing, spacing
    configuration = tiny.plans(**resampler)["configurations"]["tiny"]
    ours = export._Configuration(configuration).resampling_fn_probabilities(*arguments)
    theirs = export.ConfigurationManager(configuration).resampling_fn_probabilities(*arguments)
    torch.testing.assert_close(ours.resampled(), torch.as_tensor(theirs))
    assert torch.equal(ours.argmax().long(), torch.as_tensor(theirs).argmax(0))


def test_plans_that_resample_otherwise_keep_their_own_export(tmp_path, kernel_calls):
    plans = tiny.plans(resampling_fn_probabilities_kwargs={"order": 3})
    folder = tiny.model_folder(tmp_path, plans, tiny.dataset())
    tiny.assert_agree(*both(folder, tiny.scan()[None], FINE, use_mirroring=False))
    assert not kernel_calls


def test_the_network_is_accelerated_and_the_managers_reach_worker_processes(tmp_path):
    folder = tiny.model_folder(tmp_path, tiny.plans(), tiny.dataset())
    predictor = tiny.predictor(folder, nnunet.Predictor)
    assert isinstance(predictor.network.decoder.transpconvs[0], Accelerated)
    plans = pickle.loads(pickle.dumps(predictor.plans_manager))
    assert type(plans.get_label_manager(predictor.dataset_json)) is type(predictor.label_manager)


@pytest.mark.parametrize(
    ("method", "ending"),
    [("predict_from_files", ".nii.gz"), ("predict_from_files_sequential", ".nii")],
)
def test_a_scan_that_is_cut_short_is_refused(tmp_path, method, ending):
    folder = tiny.model_folder(tmp_path / "model", tiny.plans(), tiny.dataset(ending=ending))
    path = tiny.write(tmp_path / f"in/a_0000{ending}", tiny.scan())
    path.write_bytes(path.read_bytes()[:-3000])
    (tmp_path / "out").mkdir()
    predict = getattr(tiny.predictor(folder, nnunet.Predictor), method)
    with pytest.raises(ValueError, match=r"cannot read .*a_0000\.nii"):
        predict(str(path.parent), str(tmp_path / "out"))
    assert not list(tmp_path.glob("out/a*"))


def test_opens_a_bpca_model_without_the_environment_variable(tmp_path, monkeypatch):
    monkeypatch.delenv("nnUNet_extTrainer", raising=False)
    tiny.model_folder(tmp_path, tiny.plans(), tiny.dataset(), trainer=nnunet.nnUNetTrainerBPCA)
    arguments = tiny.scan()[None], {"spacing": FINE}
    ours = tiny.predictor(tmp_path, nnunet.Predictor).predict_single_npy_array(*arguments)
    assert "nnUNet_extTrainer" not in os.environ
    monkeypatch.setenv("nnUNet_extTrainer", str(nnunet.TRAINER_FOLDER))
    tiny.assert_agree(ours, tiny.predictor(tmp_path).predict_single_npy_array(*arguments))


@pytest.mark.slow
def test_with_torch_compile_and_worker_processes(tmp_path, monkeypatch):
    folder = tiny.model_folder(tmp_path / "model", tiny.plans(), tiny.dataset(), (0, 1))
    files = [[str(tiny.write(tmp_path / "a_0000.nii.gz", tiny.scan()))]]
    tiny.predictor(folder).predict_from_files_sequential(files, [str(tmp_path / "theirs")])
    monkeypatch.setenv("nnUNet_compile", "1")
    ours = tiny.predictor(folder, nnunet.Predictor)
    ours.predict_from_files(files, [str(tmp_path / "ours")], False, True, 1, 1)
    tiny.assert_agree(tiny.read(tmp_path / "ours.nii.gz"), tiny.read(tmp_path / "theirs.nii.gz"))
