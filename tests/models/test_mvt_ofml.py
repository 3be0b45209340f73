import hypothesis
import pytest
import timm
import torch
from hypothesis import strategies as st
from timm.models.resnet import BasicBlock, ResNet
from timm.models.vision_transformer import Block

import hpkern
from hpkern.models.multi_view import ClassTokenBlock, MultiViewTransformer, PlainTransformer, View
from hpkern.models.mutual_learning import distillation, mutual_losses
from hpkern.models.mvt_ofml import MvtOfml

PAPER_VIEWS = (View(32, 384, 6), View(16, 512, 8), View(8, 256, 4))
VIEWS = (View(16, 12, 3), View(8, 16, 2), View(4, 8, 1))
VECTOR = {
    "resnet": torch.tensor([[2.0, 0, -1]]),
    "transformer": torch.tensor([[0.0, 1, 0]]),
    "ensemble": torch.tensor([[1.0, 0.5, -0.5]]),
    "fusion": torch.tensor([[1.0, 1, -2]]),
}


def tiny(resnet=True, transformer="multi-view", **switches):
    transformers = {
        "multi-view": lambda: MultiViewTransformer(VIEWS, 32, 4),
        "plain": lambda: PlainTransformer(VIEWS[1], 32, 4),
        "none": lambda: None,
    }
    branch = ResNet(BasicBlock, (1, 1, 1, 1), channels=(8, 8, 8, 8), zero_init_last=False)
    return MvtOfml(3, branch if resnet else None, transformers[transformer](), **switches)


def full_size(tap=3):
    with torch.device("meta"):
        transformer = MultiViewTransformer(PAPER_VIEWS, 224, 6)
        return MvtOfml(8, timm.create_model("resnet50"), transformer, tap=tap)


def count(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


def test_loss_vector():
    terms = mutual_losses(VECTOR, torch.tensor([0]))
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {
            "resnet": 0.169846,
            "transformer": 1.551445,
            "fusion": 0.717736,
            "fusion to resnet": 0.462354,
            "fusion to transformer": 0.631721,
            "ensemble to fusion": 0.299525,
        },
        abs=3e-6,
    )
    assert sum(terms.values()).item() == pytest.approx(3.832627, abs=5e-6)


def test_the_printed_ensemble_term_can_be_restored():
    terms = mutual_losses(VECTOR, torch.tensor([0]), ensemble_weight=16)
    assert terms["ensemble"].item() == pytest.approx(-16 * VECTOR["ensemble"].log_softmax(1)[0, 0])


@hypothesis.given(st.floats(0, 1), st.integers(0, 2**31))
def test_mixed_labels_mix_the_loss(share, seed):
    torch.manual_seed(seed)
    logits = {head: 3 * torch.randn(5, 3) for head in VECTOR}
    first, second = torch.randint(3, (2, 5))
    soft = share * torch.eye(3)[first] + (1 - share) * torch.eye(3)[second]
    mixed, *pure = (sum(mutual_losses(logits, y).values()) for y in (soft, first, second))
    torch.testing.assert_close(mixed, share * pure[0] + (1 - share) * pure[1])


def test_a_teacher_gets_no_gradient():
    teacher, student = (torch.randn(4, 3, requires_grad=True) for _ in range(2))
    distillation(teacher, student, 4).backward()
    assert teacher.grad is None
    expected = (student / 4).softmax(1) - (teacher / 4).softmax(1)  # T / N is 1
    torch.testing.assert_close(student.grad, expected)


def test_half_precision_logits_are_widened():
    logits = {head: (1e4 * scores).half() for head, scores in VECTOR.items()}
    terms = mutual_losses(logits, torch.tensor([2])).values()
    assert all(term.dtype == torch.float32 and term.isfinite() for term in terms)


def test_parameter_count():
    model = full_size()
    assert count(model.transformer, model.classifiers["transformer"]) == 47_098_888
    assert count(model.resnet, model.classifiers["resnet"]) == 23_524_424
    assert count(model.classifiers["fusion"]) == 8_200
    assert count(model) == 70_631_512


@pytest.mark.parametrize(("tap", "shape"), [(1, (64, 112)), (2, (256, 56)), (3, (512, 28))])
def test_full_size_taps(tap, shape):
    model = full_size(tap)
    local, tokens = model.tapped(torch.empty(2, 3, 224, 224, device="meta"))
    assert (local.shape[1:3], tokens.shape) == (shape, (2, 512, 14, 14))
    assert model.classifiers["fusion"].in_features == {1: 576, 2: 768, 3: 1024}[tap]


NEITHER = {"ensemble": False, "fusion": False}
FROM_FUSION = ["fusion to resnet", "fusion to transformer"]


@pytest.mark.parametrize(
    ("switches", "output", "terms"),
    [
        (NEITHER | {"transformer": "none"}, "resnet", ["resnet"]),
        (NEITHER | {"resnet": False, "transformer": "plain"}, "transformer", ["transformer"]),
        (NEITHER | {"transformer": "plain"}, "joint", ["joint"]),
        (NEITHER, "joint", ["joint"]),
        ({"fusion": False}, "ensemble", ["resnet", "transformer", "ensemble"]),
        ({"ensemble": False}, "fusion", ["resnet", "transformer", "fusion", *FROM_FUSION]),
        ({}, "fusion", ["resnet", "transformer", "fusion", *FROM_FUSION, "ensemble to fusion"]),
    ],
    ids="ABCDEFG",
)
def test_every_parameter_gets_a_gradient(switches, output, terms):
    model, images = tiny(**switches), torch.randn(4, 3, 32, 32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):  # the first update opens cross-view attention
        optimizer.zero_grad()
        losses = mutual_losses(model.heads(images)[0], torch.tensor([0, 1, 2, 0]))
        sum(losses.values()).backward()
        optimizer.step()
    assert (model.output, list(losses)) == (output, terms)
    assert [name for name, weight in model.named_parameters() if not weight.grad.any()] == []
    torch.testing.assert_close(model.eval()(images), model.heads(images)[0][output])


def test_the_fusion_head_trains_both_branches_up_to_the_tap():
    model = tiny()
    model.heads(torch.randn(2, 3, 32, 32))[0]["fusion"].sum().backward()
    blocks = model.transformer.middle.encoder.blocks
    assert model.resnet.layer2[0].conv1.weight.grad.any() and blocks[2].mlp.fc1.weight.grad.any()
    assert model.resnet.layer3[0].conv1.weight.grad is blocks[3].mlp.fc1.weight.grad is None


def scrambled(model):
    """With cross-view attention open, and biases that are not zero."""
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model.double().eval()


def test_the_views_step_together():
    transformer = scrambled(MultiViewTransformer(VIEWS, 32, 5))
    images = torch.randn(2, 3, 32, 32, dtype=torch.float64)
    views = [transformer.coarse, transformer.middle, transformer.fine]
    tokens = [view(images, depth=0)[0] for view in views]
    for block in range(1, 6):
        if block in (2, 4):
            tokens[:2] = [
                views[i].encoder.cross_view[str(block - 1)](tokens[i], tokens[i + 1])
                for i in (0, 1)
            ]
        tokens = [view.encoder.blocks[block - 1](x) for view, x in zip(views, tokens, strict=True)]
        if block == 3:
            tapped = tokens[1][:, 1:].transpose(1, 2).reshape(2, 16, 4, 4)
    summaries = torch.cat([f(x) for f, x in zip(transformer.summaries, tokens, strict=True)], 1)
    token = transformer.norm(transformer.global_encoder(summaries)[-1][:, 0])
    torch.testing.assert_close(transformer(images, tap=3), (token, tapped))


def test_a_class_token_block_is_a_whole_block_at_that_token():
    whole, short = scrambled(Block(16, 2, qkv_bias=True)), ClassTokenBlock(16, 2).double()
    weights = whole.state_dict()
    for kind in ("weight", "bias"):
        parts = weights.pop(f"attn.qkv.{kind}").chunk(3)
        weights |= {f"attn.{name}.{kind}": part for name, part in zip("qkv", parts, strict=True)}
    short.load_state_dict(weights)
    tokens = torch.randn(2, 7, 16, dtype=torch.float64)
    torch.testing.assert_close(short(tokens), whole(tokens)[:, :1])


@pytest.mark.parametrize("transformer", ["multi-view", "plain"])
@pytest.mark.parametrize("tap", [1, 2, 3])
def test_map_identity(tap, transformer):
    model = scrambled(tiny(transformer=transformer, tap=tap))
    images = torch.randn(2, 3, 32, 32, dtype=torch.float64)
    logits, first, second = model.fusion_maps(images)
    torch.testing.assert_close(logits, model.heads(images)[0]["fusion"])
    unbiased = logits - model.classifiers["fusion"].bias
    torch.testing.assert_close(first.mean((2, 3)) + second.mean((2, 3)), unbiased)
    combined = model.maps(images)[1]
    assert combined.shape == first.shape
    torch.testing.assert_close(combined.mean((2, 3)), unbiased)


def test_maps_without_a_fusion_head_are_the_last_stage_s():
    model = tiny(transformer="none", **NEITHER).eval()
    logits, maps = model.maps(torch.randn(2, 3, 64, 64))
    assert maps.shape == (2, 3, 2, 2)
    torch.testing.assert_close(maps.sum((2, 3)), logits - model.classifiers["resnet"].bias)


def test_the_prediction_has_no_map_at_the_last_stage():
    with pytest.raises(ValueError, match="layer4"):
        hpkern.Explainer(tiny(), "resnet.layer4")(torch.randn(1, 3, 32, 32))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tiny(tap=4), "tap.*got 4"),
        (lambda: tiny(resnet=False), "needs 2.*transformer"),
        (lambda: tiny(resnet=False, transformer="none", **NEITHER), "needs 1"),
        (lambda: tiny(fusion=False).fusion_maps(torch.ones(1)), "fusion head.*ensemble"),
        (lambda: MultiViewTransformer(VIEWS, 40, 4), "multiple of the patch, 16, got 40"),
        (lambda: PlainTransformer(VIEWS[0], 32, 3), "depth.*got 3"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
