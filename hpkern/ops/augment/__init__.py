"""The steps of the augmentation groups: flips, an elastic warp, and lighting, noise and blur."""
