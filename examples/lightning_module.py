"""TD(λ) in a Lightning module, under automatic optimization. Needs the lightning package."""

from collections.abc import Iterator

import lightning
import torch
from torch import Tensor, nn

from torchtrace import TDLambda


def walk() -> Iterator[tuple[int, float, int, bool]]:
    """Steps of a five-state random walk that pays 1 for leaving on the right, in the order they happen."""
    state = 3
    while True:
        next_state = state + (1 if torch.rand(()) < 0.5 else -1)
        yield state, float(next_state == 6), next_state, next_state in (0, 6)
        state = 3 if next_state in (0, 6) else next_state


class Values(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.full((7,), 0.5))

    def configure_optimizers(self) -> TDLambda:
        self.optimizer = TDLambda(self.parameters(), lr=0.03, gamma=1.0, lam=0.5)
        return self.optimizer

    def training_step(self, step: tuple[int, float, int, bool]) -> Tensor:
        state, reward, next_state, done = step
        return self.optimizer.td_loss(
            self.table[state], reward + self.table[next_state] * (not done), done=done
        )


def main(steps: int = 1000) -> float:
    """Returns the RMS error of the learned values."""
    module = Values()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_steps=steps, accelerator="cpu", **quiet).fit(module, walk())
    return (module.table[1:6] - torch.arange(1, 6) / 6).square().mean().sqrt().item()


if __name__ == "__main__":
    print(f"RMS error: {main():.3f}")
