"""Convolution by Winograd's minimal filtering, on the CPU.

Beside the files that every operation has (see docs/development.md):

    costs.py  which convolutions the kernels take, and which of those they are faster at
"""
