"""A small network and a fixed stream of experience, for running every rule through the same checks."""

import io
import math
from functools import partial

import torch
from torch import nn

from torchtrace import Intentional, NormalizedTDLambda, ObGD, StreamX, TDLambda

BUILDERS = {
    "TDLambda": partial(TDLambda, lr=0.02),
    "TDLambda-dutch": partial(TDLambda, lr=0.02, trace="dutch"),
    "Normalized": NormalizedTDLambda,
    "Normalized-dutch": partial(NormalizedTDLambda, trace="dutch"),
    "StreamX": partial(StreamX, lr=0.01),
    "ObGD": ObGD,
    "Intentional": Intentional,
}


def network(dtype=torch.float32):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)


def features_at(t, like):
    return torch.randn(3, generator=torch.Generator().manual_seed(t)).to(like)


def loss_at(model, optimizer, t, **arguments):
    value = model(features_at(t, next(model.parameters())))
    return optimizer.td_loss(value, math.sin(t + 1), next_value=math.cos(t), **arguments)


def train(model, optimizer, steps, between=lambda: None):
    for t in steps:
        optimizer.zero_grad()
        loss_at(model, optimizer, t).backward()
        between()
        optimizer.step()
    return flat(model)


def fresh_weights(build, steps, **options):
    model = network()
    return train(model, build(model.parameters(), **options), steps)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
