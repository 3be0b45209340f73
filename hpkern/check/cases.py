"""Every operation's cases."""

from hpkern.check import augment, bpca, cam, color, norm

CASES = (*bpca.CASES, *cam.CASES, *color.CASES, *augment.CASES, *norm.CASES)
