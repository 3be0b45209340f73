"""Every operation's cases."""

from hpkern.check import augment, bpca, cam, color, loss, norm, spatial

CASES = (
    *bpca.CASES,
    *cam.CASES,
    *color.CASES,
    *augment.CASES,
    *loss.CASES,
    *norm.CASES,
    *spatial.CASES,
)
