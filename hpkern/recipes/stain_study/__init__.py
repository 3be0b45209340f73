"""Colour augmentation against stain normalisation, on unseen sites (Tellez et al. 2019)."""
