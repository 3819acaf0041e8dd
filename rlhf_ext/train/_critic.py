"""The critic, which estimates the return from each position of a response."""

import torch
from torch import Tensor, nn


class Critic(nn.Linear):
    """A linear head on the policy's last hidden states. It starts at 0, as in the paper."""

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__(width, 1, device=device, dtype=torch.float32)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        # In bfloat16 a value near 8 would move in steps of 0.06.
        with torch.autocast(hidden.device.type, enabled=False):
            return super().forward(hidden.float()).squeeze(-1)
