from .groups import GROUPS as GROUPS
from .groups import augmentation as augmentation
from .jitter import HEDJitter as HEDJitter
from .jitter import HSVJitter as HSVJitter
from .macenko import Macenko as Macenko
from .normalizer import Grayscale as Grayscale
from .normalizer import Normalizer as Normalizer
from .reinhard import Reinhard as Reinhard
