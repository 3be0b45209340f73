"""Whole slides: one file (slide.py), its tissue as a data set (tiles.py), and writing one.

Names load on first use, so that a command can look for slides without the `slides` extra.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
