"""Block PCA pooling and unpooling.

function.py checks its arguments (arguments.py, window.py) and calls reference.py or operators.py,
which sequences a back end's primitives. Only the CPU's take any window where it lies; for the
others, tiling.py copies the windows side by side.
"""
