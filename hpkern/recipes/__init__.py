"""Training runs that put the kernels to work. They need the recipes extra.

Each recipe is a package with `settings.Settings` and `train.train(settings, out)`.
"""

RECIPES = ("segmentation", "registration", "cam-audit", "transfer", "mvt-ofml", "stain-study")
