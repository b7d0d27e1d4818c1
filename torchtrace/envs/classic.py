"""Twins of Gymnasium's classic control tasks. Each takes its constants from the one that it mirrors."""

import math
from typing import Any

import torch
from torch import Tensor

from torchtrace.draws import Random
from torchtrace.envs.tensor import TensorEnv


def between(low: float, high: float, random: Random, *shape: int) -> Tensor:
    return low + (high - low) * random.uniform(*shape).double()


def wrapped(angle: Tensor) -> Tensor:
    """The same angle, from −π to π."""
    return angle - 2 * math.pi * (angle / (2 * math.pi)).round()


class CartPole(TensorEnv):
    """Barto, Sutton & Anderson (1983), by Euler's method. The state is x, ẋ, θ and θ̇."""

    def __init__(self, env: Any) -> None:
        self.push, self.gravity, self.tau = env.force_mag, env.gravity, env.tau
        self.mass, self.pole_mass, self.length = env.total_mass, env.masspole, env.length
        self.moment, self.limits = env.polemass_length, (env.x_threshold, env.theta_threshold_radians)
        self.pays_for_falls = env._sutton_barto_reward

    def initial_state(self, random: Random) -> Tensor:
        return between(-0.05, 0.05, random, 4)

    def transition(self, state: Tensor, action: Tensor, random: Random) -> tuple[Tensor, Any, Tensor]:
        _, speed, angle, spin = state.unbind()
        sin, cos = angle.sin(), angle.cos()
        drive = (self.push * (2 * action.double() - 1) + self.moment * spin**2 * sin) / self.mass
        inertia = self.length * (4 / 3 - self.pole_mass * cos**2 / self.mass)
        turning = (self.gravity * sin - cos * drive) / inertia
        speeding = drive - self.moment * turning * cos / self.mass
        state = state + self.tau * torch.stack([speed, speeding, spin, turning])
        fell = (state[0].abs() > self.limits[0]) | (state[2].abs() > self.limits[1])
        return state, -fell.double() if self.pays_for_falls else 1.0, fell


class MountainCar(TensorEnv):
    """Sutton & Barto, Example 10.1. The state is the position and the velocity."""

    def __init__(self, env: Any) -> None:
        self.force, self.gravity, self.max_speed = env.force, env.gravity, env.max_speed
        self.min_position, self.max_position = env.min_position, env.max_position
        self.goal_position, self.goal_velocity = env.goal_position, env.goal_velocity

    def initial_state(self, random: Random) -> Tensor:
        position = between(-0.6, -0.4, random)
        return torch.stack([position, torch.zeros_like(position)])

    def transition(self, state: Tensor, action: Tensor, random: Random) -> tuple[Tensor, Any, Tensor]:
        position, velocity = state.unbind()
        velocity = velocity + (self.force * (action.double() - 1) - self.gravity * (3 * position).cos())
        velocity = velocity.clamp(-self.max_speed, self.max_speed)
        position = (position + velocity).clamp(self.min_position, self.max_position)
        velocity = torch.where(position == self.min_position, velocity.clamp(min=0), velocity)
        arrived = (position >= self.goal_position) & (velocity >= self.goal_velocity)
        return torch.stack([position, velocity]), -1.0, arrived


class Pendulum(TensorEnv):
    """The state is the angle from upright, and its rate."""

    def __init__(self, env: Any) -> None:
        self.max_speed, self.max_torque, self.dt = env.max_speed, env.max_torque, env.dt
        self.pull, self.inertia = 1.5 * env.g / env.l, env.m * env.l**2 / 3

    def initial_state(self, random: Random) -> Tensor:
        return torch.stack([between(-math.pi, math.pi, random), between(-1, 1, random)])

    def transition(self, state: Tensor, action: Tensor, random: Random) -> tuple[Tensor, Tensor, bool]:
        (angle, spin), torque = state.unbind(), action[0].double().clamp(-self.max_torque, self.max_torque)
        cost = wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = spin + self.dt * (self.pull * angle.sin() + torque / self.inertia)
        spin = spin.clamp(-self.max_speed, self.max_speed)
        return torch.stack([angle + self.dt * spin, spin]), -cost, False

    def observe(self, state: Tensor) -> Tensor:
        return torch.stack([state[0].cos(), state[0].sin(), state[1]])


class Acrobot(TensorEnv):
    """Sutton & Barto's first edition, section 11.3, by Runge-Kutta. The state is θ₁, θ₂ and their rates."""

    def __init__(self, env: Any) -> None:
        m1, m2, l1, inertia = env.LINK_MASS_1, env.LINK_MASS_2, env.LINK_LENGTH_1, env.LINK_MOI
        c1, c2 = env.LINK_COM_POS_1, env.LINK_COM_POS_2
        self.inner, self.outer = m1 * c1**2 + m2 * l1**2 + inertia, m2 * c2**2 + inertia
        self.coupling, self.weights = m2 * l1 * c2, (9.8 * (m1 * c1 + m2 * l1), 9.8 * m2 * c2)
        self.dt, self.max_spins = env.dt, (env.MAX_VEL_1, env.MAX_VEL_2)
        self.torques = torch.tensor(env.AVAIL_TORQUE, dtype=torch.float64)

    def initial_state(self, random: Random) -> Tensor:
        return between(-0.1, 0.1, random, 4)

    def transition(self, state: Tensor, action: Tensor, random: Random) -> tuple[Tensor, Tensor, Tensor]:
        torque, start = self.torques[action], state.unbind()
        slopes = [self._rates(torque, *start)]
        for share in (0.5, 0.5, 1):
            ahead = [x + share * self.dt * slope for x, slope in zip(start, slopes[-1], strict=True)]
            slopes.append(self._rates(torque, *ahead))
        end = [
            x + self.dt / 6 * (a + 2 * b + 2 * c + d) for x, a, b, c, d in zip(start, *slopes, strict=True)
        ]
        spins = [spin.clamp(-most, most) for spin, most in zip(end[2:], self.max_spins, strict=True)]
        is_up = -end[0].cos() - (end[0] + end[1]).cos() > 1
        return torch.stack([wrapped(end[0]), wrapped(end[1]), *spins]), is_up.double() - 1, is_up

    def observe(self, state: Tensor) -> Tensor:
        first, second, *spins = state.unbind()
        return torch.stack([first.cos(), first.sin(), second.cos(), second.sin(), *spins])

    def _rates(self, torque: Tensor, first: Tensor, second: Tensor, *spins: Tensor) -> list[Tensor]:
        along, across = self.coupling * second.cos(), self.coupling * second.sin()
        d1, d2 = self.inner + self.outer + 2 * along, self.outer + along
        phi2 = self.weights[1] * (first + second).sin()
        phi1 = self.weights[0] * first.sin() + phi2 - across * spins[1] * (spins[1] + 2 * spins[0])
        outer = (torque + d2 / d1 * phi1 - across * spins[0] ** 2 - phi2) / (self.outer - d2**2 / d1)
        return [*spins, -(d2 * outer + phi1) / d1, outer]
