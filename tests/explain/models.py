"""Small models, and Grad-CAM with none of the explainer's machinery."""

import copy
from collections import OrderedDict

import torch
from torch import nn


def classifier(classes=3, axes=2):
    conv, norm, pool = (
        getattr(nn, f"{kind}{axes}d") for kind in ("Conv", "BatchNorm", "AdaptiveAvgPool")
    )
    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(conv(3, 6, 3, 2, 1), norm(6), nn.ReLU()),
            body=nn.Sequential(conv(6, 8, 3, 2, 1), norm(8), nn.ReLU()),
            pool=pool(1),
            flatten=nn.Flatten(),
            dropout=nn.Dropout(),
            head=nn.Linear(8, classes),
        )
    ).eval()


def detector(axes=2, channels=1):
    """One logit, the input's mean. Its map shows the input itself."""
    conv = getattr(nn, f"Conv{axes}d")(channels, 1, 1, bias=False)
    nn.init.constant_(conv.weight, 1 / channels)
    return nn.Sequential(conv, getattr(nn, f"AdaptiveAvgPool{axes}d")(1), nn.Flatten())


class Net(nn.Module):
    """Named modules, and a function of this model and its inputs as the forward pass."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.wiring = forward
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


def features_and_gradient(model, layer, inputs, score):
    """In float64, through the whole graph. `score` maps the model's output to a number."""
    model, kept = copy.deepcopy(model).double().eval(), []

    def keep(module, _, output):
        kept.append(output)
        return output.clone()

    model.get_submodule(layer).register_forward_hook(keep)
    [gradient] = torch.autograd.grad(score(model(inputs.double().requires_grad_())), kept)
    return kept[0].detach(), gradient


def raw_grad_cam(features, gradient):
    positions = tuple(range(2, features.dim()))
    return (gradient.mean(positions, keepdim=True) * features).sum(1)


def assert_near(actual, exact, tolerance=1e-4):
    assert actual.shape == exact.shape
    assert exact.any()
    assert (actual - exact).abs().max() <= tolerance * exact.abs().max()


def state_of(model):
    """Everything that an explanation could disturb."""
    return {
        "flags": [module.training for module in model.modules()],
        "hooks": [len(module._forward_hooks) for module in model.modules()],
        "trainable": [each.requires_grad for each in model.parameters()],
        "grads": [None if each.grad is None else each.grad.tolist() for each in model.parameters()],
        "values": [each.tolist() for each in model.state_dict().values()],
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
    }
