from . import functional as functional
from . import reference as reference
from . import registration as registration
from . import stain as stain
from ._runtime.backends import use_backend as use_backend
from .explain.explainer import Explainer as Explainer
from .explain.explanation import Explanation as Explanation
from .explain.faithfulness import deletion_insertion as deletion_insertion
from .explain.relevance import relevance_index as relevance_index
from .nn.acceleration.accelerate import accelerate as accelerate
from .nn.loss import DiceCELoss as DiceCELoss
from .nn.pooling import BPCAPool2d as BPCAPool2d
from .nn.pooling import BPCAPool3d as BPCAPool3d
from .nn.pooling import BPCAUnpool2d as BPCAUnpool2d
from .nn.pooling import BPCAUnpool3d as BPCAUnpool3d
from .nn.swap import swap_pooling as swap_pooling
from .ops.bpca.functional import Basis as Basis
from .stain.jitter import HEDJitter as HEDJitter
from .stain.jitter import HSVJitter as HSVJitter

__version__: str
