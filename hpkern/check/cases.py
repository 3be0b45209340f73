"""Every operation's cases."""

from hpkern.check import bpca, cam, color, norm

CASES = (*bpca.CASES, *cam.CASES, *color.CASES, *norm.CASES)
