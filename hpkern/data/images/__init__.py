"""2D images: one file (files.py), and a whole data set (image_set.py).

A new way to arrange a data set is an entry of `layouts.LAYOUTS`.
"""

from hpkern.data.images.files import find_images, read_image, read_mask, resize_image

__all__ = ["find_images", "read_image", "read_mask", "resize_image"]
