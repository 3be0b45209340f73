"""The shortest scripts that do each command's job with the usual libraries, to time as processes.

    python benchmarks/plain_commands.py register MODEL.pt MOVING FIXED LABELS OUT_FOLDER
    python benchmarks/plain_commands.py jitter IMAGE OUT.png
    python benchmarks/plain_commands.py normalize OUT_FOLDER IMAGE...

They check nothing, and know the networks' shapes. Each imports only what it uses.
"""

import sys


def register(weights, moving, fixed, labels, out):
    """SimpleITK around two passes of the default network, with max pooling for BPCA."""
    import SimpleITK as sitk
    import torch
    import torch.nn.functional as F

    state = torch.load(weights)

    def convolve(name, x, slope=0.2):
        return F.leaky_relu(
            F.conv3d(x, state[f"{name}.weight"], state[f"{name}.bias"], 1, 1), slope
        )

    def warp(volume, field):
        size = field.shape[2:]
        grid = F.affine_grid(torch.eye(3, 4)[None], field.shape, align_corners=False)
        grid += (2 * field.movedim(1, -1) / torch.tensor(size)).flip(-1)
        return F.grid_sample(volume, grid, "bilinear", "border", False)

    def network(*images):
        x, skips = torch.cat([(each - each.mean()) / each.std() for each in images], 1), []
        for level in range(4):
            skips.append(convolve(f"encoder.{level}", x))
            x = F.max_pool3d(skips[-1], 2, ceil_mode=True)
        x = convolve("decoder.0", x)
        for level in (1, 2, 3):
            x = torch.cat([F.interpolate(x, skips[-level].shape[2:]), skips[-level]], 1)
            x = convolve(f"decoder.{level}", x)
        x = convolve("refiner.1", convolve("refiner.0", convolve("decoder.4", x)))
        field = convolve("head", x, slope=1) / 8
        for _ in range(3):
            field = field + warp(field, field)
        return F.interpolate(2 * field, images[0].shape[2:], mode="trilinear")

    moving, fixed = (sitk.ReadImage(each, sitk.sitkFloat32) for each in (moving, fixed))
    affine = align(moving, fixed)
    a, b = (
        torch.from_numpy(sitk.GetArrayFromImage(each))[None, None]
        for each in (sitk.Resample(moving, fixed, affine), fixed)
    )
    first = network(a, b)
    rest = network(warp(a, first), b)
    vectors = (rest + warp(first, rest))[0].movedim(0, -1).flip(-1).double()
    vectors = vectors * torch.tensor(fixed.GetSpacing())
    vectors = vectors @ vectors.new_tensor(fixed.GetDirection()).view(3, 3).T
    field = sitk.GetImageFromArray(vectors.numpy(), isVector=True)
    field.CopyInformation(fixed)
    sitk.WriteImage(field, f"{out}/field.nii")
    sitk.WriteTransform(affine, f"{out}/affine.mat")
    both = sitk.CompositeTransform([affine, sitk.DisplacementFieldTransform(field)])
    sitk.WriteImage(sitk.Resample(moving, fixed, both), f"{out}/warped.nii.gz")
    warped = sitk.Resample(sitk.ReadImage(labels), fixed, both, sitk.sitkNearestNeighbor)
    sitk.WriteImage(warped, f"{out}/warped_labels.nii.gz")


def align(moving, fixed):
    """One search by correlation from the centres of mass, on copies of about 40³ voxels."""
    import SimpleITK as sitk

    factor = max(1, round(fixed.GetNumberOfPixels() ** (1 / 3) / 40))
    small = [sitk.BinShrink(image, [factor] * 3) for image in (fixed, moving)]
    search = sitk.ImageRegistrationMethod()
    search.SetInitialTransform(sitk.CenteredTransformInitializer(*small, sitk.AffineTransform(3)))
    search.SetMetricAsCorrelation()
    search.SetInterpolator(sitk.sitkLinear)
    search.SetOptimizerAsRegularStepGradientDescent(1.0, 1e-2, 40, gradientMagnitudeTolerance=1e-8)
    search.SetOptimizerScalesFromPhysicalShift()
    search.SetShrinkFactorsPerLevel([2, 1])
    search.SetSmoothingSigmasPerLevel([1, 0])
    return search.Execute(*small)


def jitter(image, out):
    import numpy as np
    from PIL import Image
    from skimage.color import hed2rgb, rgb2hed

    small = Image.open(image).convert("RGB")
    small.thumbnail((192, 192))
    stains, draw = rgb2hed(np.array(small)), np.random.default_rng(0).uniform
    copies = [
        hed2rgb(stains * draw(1 - sigma, 1 + sigma, 3) + draw(-sigma, sigma, 3))
        for sigma in (0, 0.05, 0.05, 0.05, 0.2, 0.2, 0.2)
    ]
    Image.fromarray((255 * np.hstack(copies)).astype(np.uint8)).save(out)


def normalize(out, *images):
    import numpy as np
    import torchstain
    from PIL import Image

    normalizer = torchstain.normalizers.MacenkoNormalizer(backend="numpy")
    for number, image in enumerate(images):
        result = normalizer.normalize(np.array(Image.open(image).convert("RGB")), stains=False)[0]
        Image.fromarray(result).save(f"{out}/{number}.png", compress_level=1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
