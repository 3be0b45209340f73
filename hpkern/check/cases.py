"""Every operation's cases."""

from hpkern.check import augment, bpca, cam, color, norm, spatial

CASES = (*bpca.CASES, *cam.CASES, *color.CASES, *augment.CASES, *norm.CASES, *spatial.CASES)
