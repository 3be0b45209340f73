"""Every operation's cases."""

from hpkern.check import augment, bpca, cam, color, conv, loss, norm, resize, spatial

CASES = (
    *bpca.CASES,
    *cam.CASES,
    *color.CASES,
    *augment.CASES,
    *loss.CASES,
    *conv.CASES,
    *norm.CASES,
    *resize.CASES,
    *spatial.CASES,
)
