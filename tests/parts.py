"""Networks and optimizers, written as a user would write them."""

import numpy as np
import torch
from torch import nn

from torchtrace.policies import policy


class Plain(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, outputs))

    def forward(self, obs):
        return self.body(obs)


class Counting(Plain):
    calls = 0

    def forward(self, obs):
        self.calls += 1
        return self.body(obs) * min(1, self.calls / 30)


class Remembering(Plain):
    def forward(self, obs):
        hidden = obs + 0.5 * getattr(self, "hidden", 0)
        self.hidden, self.outputs = hidden.detach().mean(0), self.body(hidden)
        return self.outputs


class Reassigning(Plain):
    def __init__(self, outputs):
        super().__init__(outputs)
        self.register_buffer("scale", torch.ones(4))

    def forward(self, obs):
        outputs = self.body(obs) * self.scale.mean()
        self.scale = 0.9 * self.scale + 0.1 * obs.abs().mean(0)
        return outputs


class Clamping(Plain):
    def forward(self, obs):
        self.body[0].weight.data = self.body[0].weight.data.clamp(-0.3, 0.3)
        return self.body(obs)


class Noisy(Plain):
    def forward(self, obs):
        return self.body(obs + np.random.normal())


class Elaborate(nn.Module):
    """Dropout, batch statistics, a frozen layer, a layer that is used twice, and a recurrent one."""

    def __init__(self, outputs):
        super().__init__()
        twice, frozen = nn.Linear(8, 8), nn.Linear(4, 8).requires_grad_(False)
        self.body = nn.Sequential(frozen, nn.BatchNorm1d(8), twice, nn.Tanh(), twice, nn.Dropout(0.2))
        self.cell, self.head = nn.GRU(8, 8), nn.Linear(8, outputs)

    def forward(self, obs):
        return self.head(self.cell(self.body(obs)[None])[0][0])


class Dropping(Plain):
    def forward(self, obs):
        return self.body(nn.functional.dropout(obs, 0.1, self.training))


class SignMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01, beta=0.9):
        super().__init__(params, dict(lr=lr, beta=beta))

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                param.data.add_(momentum.lerp_(param.grad, 1 - group["beta"]).sign(), alpha=-group["lr"])


class CountingSGD(torch.optim.Optimizer):
    """Keeps Python numbers, in its state and in its group."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, dict(lr=lr, rounds=0))

    def step(self):
        for group in self.param_groups:
            group["rounds"] += 1
            for param in group["params"]:
                count = self.state[param]["count"] = self.state[param].get("count", 0) + 1
                param.data -= group["lr"] * param.grad / (count + group["rounds"])


class Drawn(Plain):
    """Each instance has constants of its own, of each kind that a trace would compile in or take as given."""

    def __init__(self, outputs, gain):
        super().__init__(outputs)
        draw = torch.rand(2000)
        self.kind, self.gain = (
            gain,
            {"tensor": draw[:4], "number": draw[0].item(), "array": draw.numpy().repeat(9)}[gain],
        )

    def forward(self, obs):
        return super().forward(obs * (torch.from_numpy(self.gain)[:4] if self.kind == "array" else self.gain))


@policy
def outward(obs):
    """On a walk of three states, left from the first and right from the others."""
    return torch.stack([obs < 2, obs >= 2], -1).float()


@policy
def improper(obs):
    return 2 * outward(obs)


class LSTM(nn.Module):
    def __init__(self, outputs, observation_space):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(observation_space.shape[0], 6), nn.Linear(6, outputs)

    def forward(self, obs, memory):
        memory = self.cell(obs, memory)
        return self.head(memory[0]), memory
