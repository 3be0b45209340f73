"""Per-pixel colour maps: stain (HED) and HSV jitter, and the steps of the stain normalisers."""
