import pytest
import torch
from PIL import Image
from torch import nn

from hpkern import Explainer, reference
from tests.explain.models import classifier, detector


@pytest.fixture
def result():
    return Explainer(classifier())(torch.randn(2, 3, 16, 24), [2, 0])


def shown(axes):
    return torch.tensor(axes.images[0].get_array().data)


def test_overlay_takes_images_of_any_size(result):
    images = torch.randint(256, (2, 3, 40, 60), dtype=torch.uint8)
    expected = reference.cam_overlay(images, result.raw, torch.eye(2), "gray")
    assert (result.overlay(images, "gray").int() - expected).abs().max() <= 1


def test_overlay_stretches_float_inputs_over_their_finite_range(result):
    images = torch.tensor([-1.0, 0.0, 4.0, torch.nan]).expand(2, 1, 1, 4)
    assert result.overlay(images, alpha=0)[1, 1].tolist() == [[[0, 51, 255, 0]]] * 3
    assert result.overlay().shape == (2, 2, 3, 16, 24)


def test_an_image_is_drawn_once_for_each_class(result, tmp_path):
    result.blank[1] = torch.tensor([False, True])
    figure = result.draw(1, names=["$\\benign$", "other", "tumour"])
    benign, _, tumour = result.logits[1].softmax(0).tolist()
    assert [axes.get_title() for axes in figure.axes] == [
        f"evidence for tumour\nprobability {tumour:.1%}",
        f"evidence for $\\benign$ (blank)\nprobability {benign:.1%}",
    ]
    assert torch.equal(shown(figure.axes[0]), result.overlay()[1, 0].movedim(0, -1))
    figure.savefig(tmp_path / "maps.png")
    assert Image.open(tmp_path / "maps.png").size == (520, 260)


@pytest.mark.parametrize(
    ("cell", "finding", "slices"),
    [
        (8, (slice(3, 6), slice(19, 22), slice(11, 14)), (4, 20, 12)),  # in cells at the border
        (1, (slice(0, 9), slice(4, 7), slice(13, 24)), (4, 5, 18)),  # a plateau
    ],
)
def test_a_volume_is_sliced_through_the_middle_of_the_finding(cell, finding, slices):
    inputs = torch.zeros(1, 1, 24, 24, 24)
    inputs[0, 0][finding] = 1
    result = Explainer(nn.Sequential(nn.AvgPool3d(cell), detector(3)))(inputs)
    volume, figure = result.overlay()[0, 0].movedim(0, -1), result.draw()
    for axis, (axes, at) in enumerate(zip(figure.axes, slices, strict=True)):
        assert axes.get_title().endswith(f"%, {'DHW'[axis]} = {at}")
        assert torch.equal(shown(axes), volume.select(axis, at))


def test_a_signal_is_plotted_over_its_map(tmp_path):
    result = Explainer(classifier(axes=1))(torch.randn(2, 3, 40), [2, 0])
    figure = result.draw(1)
    assert [len(axes.lines) for axes in figure.axes] == [3, 3]
    assert torch.equal(shown(figure.axes[1])[0], result.maps[1, 1])
    assert result.overlay().shape == (2, 2, 3, 40)
    figure.savefig(tmp_path / "maps.png")


@pytest.mark.parametrize("names", [["tumour"], ["normal", "tumour"]])
def test_a_single_logit_is_titled_with_its_probability_and_the_evidence_s_side(names):
    inputs = torch.tensor([-1.0, 1]).view(2, 1, 1, 1) * torch.tensor([[1.0, 3], [3, 1]])
    result = Explainer(detector())(inputs)
    assert [result.draw(index, names=names).axes[0].get_title() for index in (0, 1)] == [
        "evidence against tumour\nprobability 11.9%",
        "evidence for tumour\nprobability 88.1%",
    ]


def test_drawing_names_bad_input(result):
    with pytest.raises(IndexError, match="index 2 is out of range for 2 inputs"):
        result.draw(2)
    with pytest.raises(ValueError, match="cover class 2, got 1 names"):
        result.draw(names=["one"])
    with pytest.raises(ValueError, match=r"got \(2, 16, 24, 3\)"):
        result.overlay(torch.zeros(2, 16, 24, 3))
