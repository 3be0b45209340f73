"""Sampling, smoothing and comparing 3D volumes: the steps of registration.

A volume is (N, C, D, H, W). A field u is (N, 3, D, H, W). Its channel c is the offset along axis c,
in voxels, and it pulls: the warped volume at x is the volume at x + u(x). Voxel centres have whole
coordinates, so a shift by whole voxels is exact, and an axis may have length 1.
"""
