"""The trainers beside `nnUNetTrainer`, on made-up batches and on the hippocampus set."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from nnunetv2.inference.export_prediction import resample_and_save
from torch.testing import assert_close

import hpkern
from hpkern.integrations import nnunet
from hpkern.nn.acceleration.layers import Accelerated
from tests.commands import invoke, python
from tests.integrations.nnunet import tiny


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Makes a trainer that is ready for its first step, with the same weights each time."""
    monkeypatch.setenv("nnUNet_results", str(tmp_path))
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path))

    def start(kind, labels=tiny.CLASSES, deep_supervision=True, **changes):
        torch.manual_seed(0)
        return tiny.trainer(
            kind, tiny.plans(**changes), tiny.dataset(labels), deep_supervision=deep_supervision
        )

    return start


def holds(module, kind):
    return any(isinstance(each, kind) for each in module.modules())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"labels": tiny.WITH_IGNORE, "batch_dice": True, "residual": True},
        {"labels": tiny.REGIONS},
        {"dims": 2, "deep_supervision": False},
    ],
    ids=["plain", "ignore label", "regions", "2D without deep supervision"],
)
def test_steps_are_those_of_nnunet(options, start):
    ours, theirs = (
        start(nnunet.nnUNetTrainerHpkern, **options),
        start(tiny.nnUNetTrainer, **options),
    )
    assert holds(ours.network, Accelerated)
    assert holds(ours.loss, hpkern.DiceCELoss) != ours.label_manager.has_regions
    for step in "train_step", "train_step", "validation_step":
        assert_close(*(getattr(each, step)(tiny.batch_for(each)) for each in (ours, theirs)))
    assert_close(ours.network.state_dict(), theirs.network.state_dict())


def test_stock_nnunet_opens_the_checkpoint(start, tmp_path):
    ours, theirs = start(nnunet.nnUNetTrainerHpkern), start(tiny.nnUNetTrainer)
    ours.train_step(tiny.batch_for(ours))
    folder = tiny.model_folder(tmp_path / "model", tiny.plans(), tiny.dataset())
    path = folder / "fold_0/checkpoint_final.pth"
    ours.save_checkpoint(str(path))
    assert b"hpkern" not in path.read_bytes().lower()
    assert_close(tiny.predictor(folder).network.state_dict(), ours.network.state_dict())
    theirs.load_checkpoint(str(path))
    assert_close(theirs.train_step(tiny.batch_for(theirs)), ours.train_step(tiny.batch_for(ours)))


@pytest.mark.parametrize("options", [{}, {"residual": True}, {"dims": 2}])
def test_bpca_learns_and_resumes(options, start, tmp_path):
    trainer, resumed = (start(nnunet.nnUNetTrainerBPCA, **options) for _ in range(2))
    assert holds(trainer.network, (hpkern.BPCAPool2d, hpkern.BPCAPool3d))
    losses = [trainer.train_step(tiny.batch_for(trainer))["loss"] for _ in range(4)]
    assert losses[-1] < losses[0]
    trainer.save_checkpoint(path := str(tmp_path / "latest.pth"))
    assert torch.load(path, weights_only=False)["trainer_name"] == "nnUNetTrainerBPCA"
    resumed.load_checkpoint(path)
    assert_close(
        resumed.train_step(tiny.batch_for(trainer)), trainer.train_step(tiny.batch_for(trainer))
    )


def test_a_cascades_next_stage_gets_the_same_labels(start):
    logits, saved = torch.from_numpy(tiny.scan((3, 9, 10, 11))).half(), []
    store = SimpleNamespace(save_seg=lambda labels, _: saved.append(labels))
    for each in start(nnunet.nnUNetTrainerHpkern), start(tiny.nnUNetTrainer):
        managers = each.plans_manager, each.configuration_manager
        properties = {"spacing": (1, 1, 1), "shape_after_cropping_and_before_resampling": (1, 1, 1)}
        resample_and_save(
            logits, (15, 21, 20), "", *managers, properties, each.dataset_json, 1, store
        )
    tiny.assert_agree(*saved)


def test_a_variant_keeps_its_loss_and_its_network(start):
    from nnunetv2.training.nnUNetTrainer.variants.loss.nnUNetTrainerCELoss import (
        nnUNetTrainerCELoss,
    )
    from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerBN import (
        nnUNetTrainerBN,
    )

    class Mixed(nnunet.nnUNetTrainerBPCA, nnUNetTrainerCELoss, nnUNetTrainerBN):
        pass

    trainer = start(Mixed)
    assert holds(trainer.network, torch.nn.BatchNorm3d) and holds(
        trainer.network, hpkern.BPCAPool3d
    )
    assert not holds(trainer.loss, hpkern.DiceCELoss)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nnUNetTrainerHpkern", "nnUNetTrainerBPCA"])
def test_steps_under_torch_compile(name, start, monkeypatch):
    """nnU-Net compiles the network by default on a GPU, and never on a CPU."""
    eager = start(getattr(nnunet, name))
    monkeypatch.setattr(tiny.nnUNetTrainer, "_do_i_compile", lambda _: True)
    compiled = start(getattr(nnunet, name))
    for _ in range(2):
        assert_close(
            compiled.train_step(tiny.batch_for(eager)), eager.train_step(tiny.batch_for(eager))
        )


# nnU-Net's own commands, in one process, with a narrow network. After a few more steps it would
# label everything background, for a while.
END_TO_END = """
import json, os, sys, torch
from pathlib import Path
from nnunetv2.experiment_planning.plan_and_preprocess_entrypoints import plan_and_preprocess_entry
from nnunetv2.inference.predict_from_raw_data import predict_entry_point
from nnunetv2.run.run_training import run_training_entry
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

def run(command, line):
    sys.argv = ["nnunet", *line.split()]
    command()

def initialize(self, original=nnUNetTrainer.initialize):
    self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 1, 3, 1
    torch.manual_seed(0)
    original(self)

trainer, folder = sys.argv[1:]
nnUNetTrainer.initialize = initialize
os.environ["nnUNet_n_proc_DA"] = "1"
run(plan_and_preprocess_entry, "-d 4 -c 3d_fullres -np 1 -npfp 1")
path = Path(folder, "preprocessed/Dataset004_Hippocampus/nnUNetPlans.json")
plans = json.loads(path.read_text())
plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]["features_per_stage"] = [8] * 4
path.write_text(json.dumps(plans))
os.environ["nnUNet_n_proc_DA"] = "0"
run(run_training_entry, f"4 3d_fullres 0 -tr {trainer} -device cpu")
if trainer == "nnUNetTrainerHpkern":
    del os.environ["nnUNet_extTrainer"]
run(predict_entry_point, f"-i {folder}/scans -o {folder}/stock -d 4 -c 3d_fullres -f 0 "
    f"-tr {trainer} -device cpu -npp 0 -nps 0")
"""


@pytest.mark.parametrize(
    "trainer",
    [
        pytest.param("nnUNetTrainerHpkern", marks=pytest.mark.native),
        pytest.param("nnUNetTrainerBPCA", marks=pytest.mark.slow),
    ],
)
def test_train_and_predict_on_the_hippocampus_set(trainer, real_data, tmp_path):
    source, raw = real_data / "msd_hippocampus", tmp_path / "raw/Dataset004_Hippocampus"
    *training, held_out = sorted((source / "imagesTr").iterdir())[:6]
    for folder, channel in ("imagesTr", "_0000"), ("labelsTr", ""):
        (raw / folder).mkdir(parents=True)
        for path in training:
            name = path.name.replace(".nii", f"{channel}.nii")
            shutil.copyfile(source / folder / path.name, raw / folder / name)
    (raw / "dataset.json").write_text(json.dumps(tiny.dataset() | {"numTraining": len(training)}))
    finer = tiny.read(held_out).repeat(2, 0).repeat(2, 2)
    tiny.write(tmp_path / "scans/a_0000.nii.gz", finer, (0.5, 1, 0.5))

    settings = {
        f"nnUNet_{each}": str(tmp_path / each) for each in ("raw", "preprocessed", "results")
    }
    settings["nnUNet_extTrainer"] = invoke("nnunet trainers").stdout.strip()
    done = python("-c", END_TO_END, trainer, str(tmp_path), nnUNet_def_n_proc="1", **settings)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-5000:]
    [model] = tmp_path.glob(f"results/*/{trainer}__*")
    assert (model / "fold_0/validation/summary.json").is_file()
    assert invoke("nnunet predict", model, tmp_path / "scans", "--out", tmp_path).exit_code == 0
    tiny.assert_agree(tiny.read(tmp_path / "a.nii.gz"), tiny.read(tmp_path / "stock/a.nii.gz"))
