from .normalizing import normalize_slide as normalize_slide
from .slide import Slide as Slide
from .tiles import SlideTiles as SlideTiles
from .tissue import sample_tissue as sample_tissue
