"""Every operation's cases."""

from hpkern.check import augment, bpca, cam, color, conv, loss, norm, spatial

CASES = (
    *bpca.CASES,
    *cam.CASES,
    *color.CASES,
    *augment.CASES,
    *loss.CASES,
    *conv.CASES,
    *norm.CASES,
    *spatial.CASES,
)
