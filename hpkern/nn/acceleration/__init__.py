"""`accelerate`: the same network, sooner and in less memory.

    accelerate.py   the public function, which gives each layer a subclass of its own class
    layers.py       those subclasses' faster methods
    eligibility.py  whether they can help with an input, which they ask on each call
    conv.py, norm.py, pool.py   their autograd Functions, which save less than PyTorch's
    recompute.py    how a layer that needs its input for the backward pass avoids saving it

Each layer stays a module of its own, is called as before, and returns the layout that it did.
So any `forward`, hook or `.view` around it sees what it always saw.
"""
