import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hpkern import Explainer, deletion_insertion, relevance_index
from tests.explain.models import Net, classifier, detector, state_of

MODES = ["evidence", "area", "minmax"]


@pytest.mark.parametrize(
    ("mode", "shares"),
    [("evidence", (2 / 13, 11 / 13)), ("area", (1 / 4, 3 / 4)), ("minmax", (10 / 19, 9 / 19))],
)
def test_relevance_of_a_worked_example(mode, shares):
    raw = torch.tensor([[[[1.0, -2], [0, -3]], [[-1, 2], [4, 0]]]])
    index, sums = relevance_index(raw, mode, return_sums=True)
    torch.testing.assert_close(index, torch.tensor([shares]))
    assert sums.tolist() == [[-4, 5]]


@given(
    st.integers(2, 6), st.lists(st.integers(2, 5), min_size=1, max_size=3), st.sampled_from(MODES)
)
def test_relevance_is_a_share_and_ignores_scale_and_common_shift(classes, size, mode):
    raw = torch.randn(2, classes, *size).double()
    index = relevance_index(raw, mode)
    assert (index >= 0).all()
    torch.testing.assert_close(index.sum(1), torch.ones(2).double())
    shift = 1 if mode == "minmax" else torch.randn(2, 1, *size)
    torch.testing.assert_close(relevance_index(3 * raw + shift, mode), index)


@pytest.mark.parametrize("mode", MODES)
def test_relevance_of_ties_and_of_non_finite_maps(mode):
    raw = torch.full((4, 7, 2, 2), 0.1)
    raw[1, 0, 0, 0], raw[2, 1, 0, 0], raw[3, 6, 1, 1] = torch.nan, torch.inf, -torch.inf
    index = relevance_index(raw, mode)
    torch.testing.assert_close(index[0], torch.full((7,), 1 / 7))
    assert index[1:].isnan().all()


def test_evidence_follows_the_bias_free_logits_of_two_classes():
    model, inputs = classifier(classes=2), torch.randn(16, 3, 16, 16)
    pooled = model[:4](inputs).mean(0).detach()
    model.head.weight.data -= (model.head.weight @ pooled)[:, None] * pooled / pooled.dot(pooled)
    result = Explainer(model, method="cam")(inputs, "all")
    winners = (result.logits - model.head.bias).argmax(1)
    assert len(winners.unique()) == 2
    assert torch.equal(relevance_index(result.raw).argmax(1), winners)


def test_relevance_names_bad_input():
    with pytest.raises(ValueError, match=r'classes="all"\), got \(2, 1, 3, 3\)'):
        relevance_index(torch.ones(2, 1, 3, 3))
    with pytest.raises(ValueError, match="got 'mean'"):
        relevance_index(torch.ones(2, 2, 3, 3), "mean")


def test_deletion_and_insertion_of_a_worked_example():
    image = torch.tensor([[[[1.0, 4], [3, 2]]]])
    maps = torch.cat([image, -image], 1)
    scores = deletion_insertion(
        nn.Flatten(), image, maps, [0, 0], steps=4, target=lambda y: y.sum(1)
    )
    assert scores.deletion_curve.tolist() == [[[10, 6, 3, 1, 0], [10, 9, 7, 4, 0]]]
    assert scores.insertion_curve.tolist() == [[[0, 4, 7, 9, 10], [0, 1, 3, 6, 10]]]
    assert (scores.deletion.tolist(), scores.insertion.tolist()) == ([[3.75, 6.25]], [[6.25, 3.75]])


@pytest.mark.parametrize("classes", [1, 3])
def test_a_faithful_map_beats_its_opposite(classes):
    model = classifier(classes, axes=3).train()
    model.stem, model.body = nn.Conv3d(3, 8, 1, bias=False), nn.ReLU()
    inputs, before = torch.randn(2, 3, 4, 6, 6), state_of(model)
    result = Explainer(model)(inputs)
    good, bad = (
        deletion_insertion(model, inputs, maps, result.classes, steps=6)
        for maps in (result.raw, -result.raw)
    )
    assert (good.deletion < bad.deletion).all() and (good.insertion > bad.insertion).all()
    assert state_of(model) == before
    probabilities = result.logits.softmax(1)
    if classes == 1:
        probabilities = torch.cat([-result.logits, result.logits], 1).sigmoid()
    torch.testing.assert_close(good.deletion_curve[..., 0], probabilities.amax(1, keepdim=True))


ENDINGS = {
    "softmax": (3, lambda y: y.softmax(1)),
    "log-softmax": (3, lambda y: y.log_softmax(1)),
    "softmax by hand": (3, lambda y: y.exp() / y.exp().sum(1, keepdim=True)),
    "mean of softmaxes": (3, lambda y: torch.stack([y.softmax(1)] * 2).mean(0)),
    "sigmoid": (1, lambda y: y.sigmoid().squeeze(1)),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_model_that_gives_probabilities_gets_no_second_softmax(ending):
    classes, end = ENDINGS[ending]
    net, inputs = classifier(classes), torch.randn(4, 3, 8, 8)
    net.head.bias.data -= net(inputs).mean(0).detach()
    model = Net(lambda m, x: end(m.net(x)), net=net)
    plain, result = Explainer(net)(inputs), Explainer(model)(inputs)
    assert torch.equal(result.classes, plain.classes)
    torch.testing.assert_close(result.probabilities, plain.probabilities)
    torch.testing.assert_close(
        *(
            deletion_insertion(each, inputs, plain.maps, plain.classes, steps=3)
            for each in (model, net)
        )
    )


def test_sigmoids_of_several_labels_are_kept():
    model, inputs = classifier().append(nn.Sigmoid()), torch.randn(2, 3, 8, 8)
    result = Explainer(model)(inputs, "all")
    scores = deletion_insertion(model, inputs, result.maps, "all", steps=1)
    torch.testing.assert_close(result.probabilities, model(inputs))
    torch.testing.assert_close(scores.deletion_curve[..., 0], model(inputs))


def test_one_logit_explains_the_prediction_unless_its_class_is_given():
    inputs = torch.tensor([[-5.0, 1, 0], [5, -1, 0]]).view(2, 1, 1, 3)
    explain = Explainer(detector())
    result = explain(inputs)
    assert result.classes.tolist() == [[-1], [0]]
    assert result.maps.flatten(1).tolist() == [[1, 0, 0], [1, 0, 0]]
    assert explain(inputs, 0).maps.flatten(1).tolist() == [[0, 1, 0], [1, 0, 0]]
    assert torch.equal(explain(inputs, result.classes).raw, result.raw)
    # Removing the evidence makes either prediction less certain.
    curves = deletion_insertion(detector(), inputs, result.maps, result.classes, steps=3)
    expected = torch.tensor([4 / 3, -1 / 3]).sigmoid().expand(2, 2)
    torch.testing.assert_close(curves.deletion_curve[:, 0, :2], expected)


def test_ties_favour_no_part_of_the_image_and_nan_scores_nan():
    images, maps = torch.ones(2, 1, 32, 32), torch.zeros(2, 1, 32, 32)
    maps[1, 0, 0, 0] = torch.nan
    scores = deletion_insertion(nn.Flatten(), images, maps, target=lambda y: y[:, :512].mean(1))
    assert scores.deletion[0].item() == pytest.approx(0.5, abs=0.05)
    assert scores.deletion[1].isnan().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"maps": torch.ones(2, 1, 4, 4)}, r"got \(2, 1, 4, 4\)"),
        ({"classes": [0, 1]}, "1 maps for each image, but 2 classes"),
        ({"steps": 0}, "got 0"),
        ({"baseline": torch.ones(3)}, r"got \(3,\)"),
    ],
)
def test_deletion_names_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        deletion_insertion(
            classifier(), torch.ones(2, 3, 8, 8), **{"maps": torch.ones(2, 1, 8, 8), **options}
        )
