"""A model folder and the steps from a scan's files to its results, for `hpkern nnunet predict`.

The steps are nnU-Net's. This adds the checks that it lacks.
"""

import contextlib
import io
import json
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.imageio.tif_reader_writer import Tiff3DIO
from nnunetv2.inference.export_prediction import (
    convert_predicted_logits_to_segmentation_with_correct_shape,
)
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot
from torch import Tensor

from hpkern._files import Save
from hpkern.integrations.nnunet.predictor import Predictor
from hpkern.integrations.nnunet.scans import Scan, check_whole, reading

_TWO_FILE_ENDINGS = (".mhd", ".nhdr", ".hdr", ".img", ".img.gz")

Properties = dict[str, Any]
"""What nnU-Net notes about a scan in order to put the labels back in its grid."""


class Model:
    """
    Attributes:
        channels: How many a scan must have.
        previous_stage: For a cascade, the configuration whose labels it takes too.
        ending: That of the label maps' files.
        input_endings: Those that a scan's files may have.
    """

    def __init__(
        self,
        folder: Path,
        folds: Sequence[str],
        checkpoint: str,
        device: str,
        step_size: float,
        mirroring: bool,
    ) -> None:
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # nnU-Net narrates its search
                self._predictor = Predictor(
                    step_size,
                    use_mirroring=mirroring,
                    device=torch.device(device),
                    allow_tqdm=sys.stderr.isatty(),
                )
                self._predictor.initialize_from_trained_model_folder(str(folder), folds, checkpoint)
        except Exception as error:  # A damaged pickle can raise anything.
            raise ValueError(f"nnU-Net cannot load {folder}: {error!r}") from error
        for fold, weights in zip(folds, self._predictor.list_of_parameters, strict=True):
            if not all(each.isfinite().all() for each in weights.values()):
                raise ValueError(f"{folder / f'fold_{fold}' / checkpoint} holds NaN or infinity")
        self._plans, self._dataset = self._predictor.plans_manager, self._predictor.dataset_json
        self._configuration = self._predictor.configuration_manager
        self._reader = self._plans.image_reader_writer_class()
        self.channels = len(self._dataset.get("modality") or self._dataset["channel_names"])
        self.previous_stage: str | None = self._configuration.previous_stage_name
        self.ending: str = self._dataset["file_ending"]
        if self.ending in _TWO_FILE_ENDINGS:
            raise ValueError(
                f"the file_ending {self.ending} splits a label map over two files; set another in "
                f"{folder / 'dataset.json'}, such as .nii.gz"
            )
        readable = {self.ending, *getattr(self._reader, "supported_file_endings", ())}
        self.input_endings = sorted(readable | {".nii"} if ".nii.gz" in readable else readable)

    def descriptions(self) -> dict[str, str]:
        """The files that nnU-Net's postprocessing and ensembling expect beside the results."""
        contents = {"dataset.json": self._dataset, "plans.json": self._plans.plans}
        return {name: json.dumps(content, indent=4) for name, content in contents.items()}

    def files_of(self, scan: Scan) -> list[Path]:
        """Those that are read for it, if they exist."""
        if isinstance(self._reader, Tiff3DIO):
            return [*scan.files, scan.files[0].with_name(f"{scan.name}.json")]
        return [*scan.files]

    def result_endings(self, probabilities: bool) -> list[str]:
        spacing = [".json"] if isinstance(self._reader, Tiff3DIO) else []
        return [self.ending, *spacing, *([".npz", ".pkl"] if probabilities else [])]

    def preprocess(self, scan: Scan, previous_labels: Path | None) -> tuple[Tensor, Properties]:
        image, properties = self._read(scan)
        labels = None
        if previous_labels is not None:
            with reading([previous_labels]):
                labels, _ = self._reader.read_seg(str(previous_labels))
            if labels.shape[1:] != image.shape[1:]:
                raise ValueError(f"the labels in {previous_labels} are not of this scan's size")
        preprocessor = self._configuration.preprocessor_class(verbose=False)
        image, labels, properties = preprocessor.run_case_npy(
            image, labels, properties, self._plans, self._configuration, self._dataset
        )
        if previous_labels is not None:
            classes = self._predictor.label_manager.foreground_labels
            image = np.vstack([image, convert_labelmap_to_one_hot(labels[0], classes, image.dtype)])
        return torch.from_numpy(image).float(), properties

    def predict(self, image: Tensor) -> Tensor:
        return self._predictor.predict_logits_from_preprocessed_data(image)

    def export(
        self, logits: Tensor, properties: Properties, files: dict[str, Path]
    ) -> dict[Path, Save]:
        """How to save each of a scan's `files`, which are keyed by `result_endings`."""
        managers = self._plans, self._configuration, self._predictor.label_manager
        with_probabilities = ".npz" in files
        result = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, *managers, properties, with_probabilities, num_threads_torch=1
        )
        labels = result[0] if with_probabilities else result
        saves: dict[str, Save] = {
            self.ending: lambda draft: self._write_labels(draft, labels, properties),
            ".json": lambda draft: draft.write_text(json.dumps({"spacing": properties["spacing"]})),
            ".npz": lambda draft: np.savez_compressed(draft, probabilities=result[1]),
            ".pkl": lambda draft: draft.write_bytes(pickle.dumps(properties)),
        }
        return {path: saves[ending] for ending, path in files.items()}

    def _write_labels(self, path: Path, labels: np.ndarray, properties: Properties) -> None:
        """They are read back, since ITK does not notice when a full disk cuts a file short."""
        try:
            self._reader.write_seg(labels, str(path), properties)
            check_whole(path)
            self._reader.read_seg(str(path))
        except (RuntimeError, EOFError) as error:
            raise OSError("it was not written whole; is the disk full?") from error

    def _read(self, scan: Scan) -> tuple[np.ndarray, Properties]:
        first = scan.files[0]
        if isinstance(self._reader, Tiff3DIO) and not first.stem.endswith("_0000"):
            raise ValueError("nnU-Net finds a TIFF's spacing only if the name ends in _0000")
        with reading(scan.files):
            image, properties = self._reader.read_images([str(path) for path in scan.files])
        if len(image) != self.channels:
            raise ValueError(f"it has {len(image)} channels, and the model takes {self.channels}")
        if not np.isfinite(image).all():
            raise ValueError("it holds NaN or infinity")
        if not np.ptp(image, axis=(1, 2, 3)).any():
            raise ValueError("it is blank")
        return image, properties
