"""Block PCA pooling and unpooling.

Beside the files that every operation has (see docs/development.md):

    window.py         MaxPool's window arguments, and their encoding for the operators
    layout.py         the views and scratch tensors that the primitives take
    tiling.py         copying windows side by side, for back ends that cannot read them in place
    algebra.py        the small-matrix steps in PyTorch
    rescaling.py      inputs too large or too small to square
    checkpointing.py  running statistics under gradient checkpointing
"""
