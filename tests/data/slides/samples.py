"""Small slides in the ways that scanners and converters store them."""

import functools
import io
import itertools
import struct

import imagecodecs
import numpy as np
import tifffile
import torch
from PIL import Image

from hpkern.bench.normalizers import tissue

WIDTH, HEIGHT, TILE = 1104, 600, 128
TISSUE = np.s_[100:500, 200:1090]
PATIENT = "Jane Roe 1950-02-03"
PIXEL_SIZE = 0.25
RESOLUTION = {"resolution": (1e4 / PIXEL_SIZE,) * 2, "resolutionunit": "CENTIMETER"}
OME_SIZE = {"PhysicalSizeX": PIXEL_SIZE, "PhysicalSizeY": PIXEL_SIZE}


@functools.cache
def _picture(**options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        pixels = np.full((HEIGHT, WIDTH, 3), 243, np.uint8)
        pixels[TISSUE] = tissue((1, 400, 890), **options)[0].movedim(0, -1)
    return pixels


def picture(**options):
    return _picture(**options).copy()


def reduced(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def label(side=300):
    return np.full((side, side + 40, 3), (10, 200, 10), np.uint8)


def encoded_tiles(pixels, encode):
    padded = np.pad(pixels, [(0, -side % TILE) for side in pixels.shape[:2]] + [(0, 0)], "edge")
    corners = itertools.product(*(range(0, side, TILE) for side in pixels.shape[:2]))
    return [bytes(encode(padded[y : y + TILE, x : x + TILE].copy())) for y, x in corners]


def write_tiles(writer, pixels, tiles, **options):
    shape = {"shape": pixels.shape, "dtype": np.uint8, "tile": (TILE, TILE)}
    writer.write(iter(tiles), **shape, **{"photometric": "rgb", "metadata": None} | options)


def generic(path, pixels, **options):
    defaults = {"tile": (TILE, TILE), "photometric": "rgb", "description": PATIENT}
    tifffile.imwrite(path, pixels, metadata=None, **defaults | options)


def pyramid(path, pixels, **options):
    with tifffile.TiffWriter(path) as writer:
        for factor in 1, 4, 16:
            level = {"tile": (TILE, TILE), "subfiletype": int(factor > 1), "metadata": None}
            writer.write(reduced(pixels, factor), **level, **RESOLUTION | options)


def _rgb_jpeg(tile):
    """As Aperio's: nothing in the stream says that it is not YCbCr."""
    data = bytearray(imagecodecs.jpeg8_encode(tile, 95, colorspace="RGB", outcolorspace="RGB"))
    assert data[2:4] == b"\xff\xee"
    del data[2:18]
    frame, scan = data.index(b"\xff\xc0"), data.index(b"\xff\xda")
    data[frame + 10 : frame + 19 : 3] = data[scan + 5 : scan + 11 : 2] = b"\0\1\2"
    return data


def _jpeg_2000(tile, mode):
    colours = np.asarray(Image.fromarray(tile).convert(mode))
    return imagecodecs.jpeg2k_encode(colours, codecformat="j2k", mct=False, level=45)


APERIO_CODECS = {
    7: _rgb_jpeg,
    33003: functools.partial(_jpeg_2000, mode="YCbCr"),
    33005: functools.partial(_jpeg_2000, mode="RGB"),
}


def aperio(path, pixels, codec=7, **options):
    header = f"Aperio Image Library v12\r\n{WIDTH}x{HEIGHT}|MPP = {PIXEL_SIZE}|Filename = {PATIENT}"
    with tifffile.TiffWriter(path) as writer:
        for factor in 1, 4:
            level = reduced(pixels, factor)
            tiles = encoded_tiles(level, APERIO_CODECS[codec])
            write_tiles(writer, level, tiles, compression="zlib", description=header, **options)
            if factor == 1:
                writer.write(reduced(pixels, 8), description=header, metadata=None)
        for name, kind in ("label", 1), ("macro", 9):
            text = f"Aperio Image Library v12\r\n{name} 340x300"
            writer.write(label(), description=text, subfiletype=kind, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages[0], tiff.pages[2]:
            page.tags["Compression"].overwrite(codec)


def philips(path, pixels):
    def attribute(name, value, kind="IString"):
        return f'<Attribute Name="{name}" Group="0" Element="0" PMSVR="{kind}">{value}</Attribute>'

    def array(name, kind, items):
        objects = "".join(f'<DataObject ObjectType="{kind}">{each}</DataObject>' for each in items)
        return attribute(name, f"<Array>{objects}</Array>", "IDataObjectArray")

    def spacing(factor):
        text = " ".join([f"&quot;{factor * PIXEL_SIZE / 1000}&quot;"] * 2)
        return attribute("DICOM_PIXEL_SPACING", text, "IDoubleArray")

    levels = array(
        "PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", map(spacing, (1, 2))
    )
    image = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing(1) + levels
    body = attribute("PIM_DP_UFS_BARCODE", PATIENT) + array(
        "PIM_DP_SCANNED_IMAGES", "DPScannedImage", [image]
    )
    text = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{body}</DataObject>'
    options = {"tile": (TILE, TILE), "compression": "jpeg", "subsampling": (1, 1), "metadata": None}
    with tifffile.TiffWriter(path) as writer:
        writer.write(pixels, description=text, software="Philips DP v1.0", **options)
        writer.write(reduced(pixels, 2), subfiletype=1, **options)


def hamamatsu(path, pixels):
    """One JPEG with restart markers, in a TIFF whose offsets have 64 bits."""
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "jpeg", quality=95, subsampling=0, restart_marker_rows=1)
    data = stream.getvalue() + bytes(len(stream.getvalue()) % 2)
    per_centimetre = struct.pack("<II", round(1e4 / PIXEL_SIZE), 1)
    height, width, _ = pixels.shape
    longs = {256: width, 257: height, 273: 20, 278: height, 279: len(stream.getvalue()), 65420: 1}
    entries = {code: (4, value) for code, value in longs.items()} | {65424: (9, 0)}
    entries |= {code: (3, value) for code, value in {259: 7, 262: 6, 277: 3, 296: 3}.items()}
    entries |= {282: (5, 12), 283: (5, 12), 65421: (11, int.from_bytes(struct.pack(">f", 40)))}
    tags = [struct.pack("<HHII", code, kind, 1, x) for code, (kind, x) in sorted(entries.items())]
    directory = struct.pack("<H", len(tags)) + b"".join(tags) + bytes(8 + 4 * len(tags))
    path.write_bytes(
        b"II*\0" + struct.pack("<Q", 20 + len(data)) + per_centimetre + data + directory
    )


def dicom(path, pixels):
    import pydicom

    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage
    data.SOPInstanceUID, data.SeriesInstanceUID = pydicom.uid.generate_uid(), "1.2.3"
    data.PatientName, data.ImageType = PATIENT, ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    data.TotalPixelMatrixRows, data.TotalPixelMatrixColumns, _ = pixels.shape
    data.DimensionOrganizationType, data.PhotometricInterpretation = "TILED_FULL", "RGB"
    data.Rows = data.Columns = TILE
    data.BitsAllocated = data.BitsStored = 8
    data.HighBit, data.SamplesPerPixel = 7, 3
    data.PixelRepresentation = data.PlanarConfiguration = 0
    tiles = encoded_tiles(pixels, np.ndarray.tobytes)
    data.NumberOfFrames, data.PixelData = len(tiles), b"".join(tiles)
    data.file_meta = pydicom.dataset.FileMetaDataset()
    data.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    data.save_as(path, enforce_file_format=True)


def ome(path, values, axes="YXS", metadata=OME_SIZE, **options):
    metadata = {"axes": axes, "Name": PATIENT, "Description": PATIENT, **metadata}
    photometric = "minisblack" if "C" in axes or axes == "YX" else "rgb"
    defaults = {"tile": (TILE, TILE), "photometric": photometric}
    tifffile.imwrite(path, values, ome=True, metadata=metadata, **defaults | options)


def ome_series(path, named_pictures):
    with tifffile.TiffWriter(path, ome=True) as writer:
        for name, pixels in named_pictures:
            writer.write(pixels, tile=(TILE, TILE), metadata={"Name": name, **OME_SIZE})


def planes(pixels):
    return np.moveaxis(pixels, -1, 0)


def _blue_first(path, pixels):
    names = {"Channel": {"Name": ["Blue", "Green", "Red"]}}
    ome(path, planes(pixels)[::-1], "CYX", OME_SIZE | names)


_NANOMETRES = {f"PhysicalSize{x}": 250 for x in "XY"} | {f"PhysicalSize{x}Unit": "nm" for x in "XY"}

# For each file: how it is written, its pixel size, and the mean error of its compression in levels.
KINDS = {
    "tiled.tif": (generic, None, 0),
    "72-dpi.TIFF": (functools.partial(generic, resolution=(72, 72), compression="lzw"), None, 0),
    "pyramid.tif": (functools.partial(pyramid, compression="jpeg"), PIXEL_SIZE, 4),
    "rgb-jpeg.svs": (aperio, PIXEL_SIZE, 2),
    "ycbcr-2000.svs": (functools.partial(aperio, codec=33003), PIXEL_SIZE, 3),
    "rgb-2000.svs": (functools.partial(aperio, codec=33005), PIXEL_SIZE, 2),
    "philips.tiff": (philips, PIXEL_SIZE, 3),
    "hamamatsu.ndpi": (hamamatsu, PIXEL_SIZE, 3),
    "level.dcm": (dicom, None, 0),
    "no-size.ome.tif": (functools.partial(ome, metadata={}, compression="zlib"), None, 0),
    "nanometres.ome.tif": (functools.partial(ome, metadata=_NANOMETRES), PIXEL_SIZE, 0),
    "planar.ome.tif": (lambda path, x: ome(path, planes(x), "SYX"), PIXEL_SIZE, 0),
    "channels.ome.tif": (_blue_first, PIXEL_SIZE, 0),
    "16-bit.ome.tif": (lambda path, x: ome(path, x * np.uint16(257)), PIXEL_SIZE, 0),
    "12-bit.ome.btf": (
        lambda path, x: ome(path, x * np.uint16(16) + 7, tile=None, byteorder=">", bigtiff=True),
        PIXEL_SIZE,
        0,
    ),
    "strips.ome.tiff": (
        functools.partial(ome, tile=None, rowsperstrip=7, compression="zlib", predictor=True),
        PIXEL_SIZE,
        0,
    ),
    "label-first.ome.tif": (
        lambda path, x: ome_series(path, [("label", label(1100)), ("a", x), ("", reduced(x, 2))]),
        PIXEL_SIZE,
        0,
    ),
}


def write(folder, name, pixels=None):
    KINDS[name][0](folder / name, picture() if pixels is None else pixels)
    return folder / name


def spoil_tile(path, index):
    """Overwrite the middle of a tile of the finest level."""
    with tifffile.TiffFile(path) as tiff:
        offset, size = tiff.pages.first.dataoffsets[index], tiff.pages.first.databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset + size // 2)
        file.write(b"\xff\xd9" * 8)


def drop_tile(path, index):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in "TileOffsets", "TileByteCounts":
            tag = tiff.pages.first.tags[name]
            tag.overwrite([0 if place == index else x for place, x in enumerate(tag.value)])
