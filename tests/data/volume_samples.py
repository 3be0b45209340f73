"""Small volumes, grids and files for the tests of 3D data."""

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from pydicom import Dataset, uid
from scipy.spatial.transform import Rotation

from hpkern.data.volumes import Grid, Volume


def affine(degrees=(0, 0, 0), spacing=(1, 1, 1), origin=(0, 0, 0)):
    turn = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return nib.affines.from_matvec(turn * spacing, origin)


def centred(shape, degrees=(0, 0, 0), spacing=(1, 1, 1), centre=(0, 0, 0)):
    middle = Grid(shape, affine(degrees, spacing)).centre
    return Grid(shape, affine(degrees, spacing, np.subtract(centre, middle)))


def triples(elements):
    return st.tuples(elements, elements, elements)


def grids(smallest=1):
    """Oblique or not, anisotropic, of either hand, and all near the origin."""
    return st.builds(
        centred,
        triples(st.integers(smallest, 9)),
        triples(st.sampled_from([0, 90, 180, -90])) | triples(st.integers(-180, 180)),
        triples(st.sampled_from([0.7, 1, -1, 1.3, -2.1])),
        triples(st.sampled_from([0.13, -0.91, 1.37])),
    )


def noise(grid, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return Volume(torch.rand(grid.shape, generator=generator), grid.affine)


def head():
    """A textured ellipsoid without any symmetry, and three labels, in a 32×36×30 volume."""
    grid = centred((32, 36, 30))
    coarse = torch.rand(1, 1, 9, 10, 8, generator=torch.Generator().manual_seed(1))
    texture = F.interpolate(coarse, grid.shape, mode="trilinear")[0, 0]
    axes = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in grid.shape), indexing="ij")
    radius = sum((axis / size) ** 2 for axis, size in zip(axes, (0.7, 0.8, 0.6), strict=True))
    image = (
        (0.2 + 0.8 * texture) * (4 - 4 * radius).clamp(0, 1) * (1 + 0.4 * axes[0] + 0.2 * axes[1])
    )
    labels = (radius < 0.9) * (1 + (axes[1] > 0) + (axes[1] > 0) * (axes[0] > 0).byte())
    return Volume(image / image.max(), grid.affine), Volume(labels.byte(), grid.affine)


def ct_phantom(seed=0):
    """In Hounsfield units: a body with a lung (label 1) and an organ (2), in a circle of air."""
    random = np.random.default_rng(seed)
    i, j, k = np.indices((24, 24, 20)) - 11.5
    labels = np.zeros(i.shape, np.uint8)
    for label, side in (1, -5), (2, 5):
        labels[(i - side) ** 2 + j**2 + (k + random.uniform(0, 4)) ** 2 / 3 < 16] = label
    body = np.where((i / 11) ** 2 + (j / 8) ** 2 < 1, 30, -1000)
    values = np.choose(labels, [body, -800, 180]) + random.normal(0, 10, i.shape)
    values = np.where(i**2 + j**2 < 144, values, -1024).round().clip(-1024).astype(np.float32)
    return tuple(
        Volume(torch.from_numpy(each), affine(spacing=(8, 8, 8))) for each in (values, labels)
    )


def save(path, values=None, placement=None):
    """An image by default, and labels 0 to 2 if the path looks like that of a label map."""
    if values is None:
        values = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
        values = values % 3 if "seg" in path.name or "label" in path.parent.name else values
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nib.Nifti1Image(np.asarray(values), np.eye(4) if placement is None else placement)
    image.to_file_map(image.make_file_map({"image": str(path)}))
    return path


def save_dicom(path, tags, kind=uid.CTImageStorage):
    tags.SOPClassUID, tags.SOPInstanceUID = kind, uid.generate_uid()
    tags.PatientComments = "Long enough to look like a real header. " * 9
    tags.ensure_file_meta()
    tags.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    tags.save_as(path, enforce_file_format=True)


def save_series(folder, volume, name="IM"):
    """Whole numbers as CT slices, each with a scale of its own, named in no useful order."""
    folder.mkdir(parents=True, exist_ok=True)
    lps, series, files = np.diag([-1, -1, 1, 1]) @ volume.affine, uid.generate_uid(), []
    steps = np.linalg.norm(lps[:3, :2], axis=0)
    for index, plane in enumerate(volume.values.numpy().T):
        tags = Dataset()
        tags.Modality, tags.SeriesInstanceUID = "CT", series
        tags.ImageOrientationPatient = (lps[:3, :2] / steps).T.ravel().round(6).tolist()
        tags.ImagePositionPatient = (lps @ [0, 0, index, 1])[:3].round(4).tolist()
        tags.PixelSpacing = steps[::-1].round(6).tolist()
        tags.RescaleSlope, tags.RescaleIntercept = (1, 0.5)[index % 2], -4000
        stored = ((plane + 4000) / tags.RescaleSlope).astype("<u2", order="C")
        tags.set_pixel_data(stored, "MONOCHROME2", 16)
        files.append(folder / f"{name}.{7 * index % 101}")
        save_dicom(files[-1], tags)
    return files


def itk_resample(moving, reference, field=None, labels=False):
    """What SimpleITK makes of these files, in nibabel's axis order."""
    transform = sitk.Transform()
    if field:
        transform = sitk.DisplacementFieldTransform(sitk.ReadImage(field, sitk.sitkVectorFloat64))
    rule = sitk.sitkNearestNeighbor if labels else sitk.sitkLinear
    kind = sitk.sitkUInt8 if labels else sitk.sitkFloat32
    result = sitk.Resample(sitk.ReadImage(moving, kind), sitk.ReadImage(reference), transform, rule)
    return torch.from_numpy(sitk.GetArrayFromImage(result).T.copy())
