"""The critic, which estimates the return from each position of a response."""

import torch
from torch import Tensor, nn

from rlhf_ext._runs import Ranks, laid_out_as

# A batch's weight in the fit falls by this factor with each step, as the policy moves on.
_DECAY = 0.8
# Guesses at the returns' noise over signal. The best penalty is that times features/episodes.
_NOISE = (30.0, 10.0, 3.0, 1.0, 0.3)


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


class Ridge:
    """Fits a critic to recent batches by ridge regression on standardised features.

    Gradient steps cannot do that in a short run: a few of a transformer's features are a hundred
    times the size of the rest, and a rate that is stable for those leaves the others at 0.

    Of several penalties, it takes the one whose earlier fits best predicted the batch after them.
    """

    def __init__(self, critic: Critic, ranks: Ranks) -> None:
        self._critic, self._ranks, size = critic, ranks, critic.in_features + 2
        device = "cpu" if critic.weight.device.type == "mps" else critic.weight.device

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.float64, device=device)

        # A token is the row [features, 1, return], and a fit is [weights, bias, -1]. Their product
        # is the token's error, so the Gram matrix of the rows is all that fitting needs.
        self._gram, self._batch = zeros(size, size), zeros(size, size)
        self._fits, self._errors = zeros(len(_NOISE), size), zeros(len(_NOISE))
        self._episodes, self._seen = zeros(), set[int]()

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors to save, and to load into."""
        return {name: getattr(self, f"_{name}") for name in ("gram", "fits", "errors", "episodes")}

    @property
    def is_fitted(self) -> bool:
        return bool(self._episodes > 0)

    def forget_batch(self) -> None:
        self._batch.zero_()
        self._seen.clear()

    @torch.no_grad()
    def observe(self, key: int, hidden: Tensor, returns: Tensor, mask: Tensor) -> None:
        """Adds a micro-batch's tokens to the batch, once for each `key`: FSDP may repeat a pass."""
        if key in self._seen:
            return
        self._seen.add(key)
        columns = hidden.float(), torch.ones_like(returns)[..., None], returns[..., None]
        rows = torch.where(mask[..., None], torch.cat(columns, -1), 0).flatten(0, -2)
        rows = rows.to(self._batch.device).double()
        self._batch.addmm_(rows.T, rows)

    @torch.no_grad()
    def fit(self, episodes: int) -> None:
        """Sets the critic's weights. `episodes` is the size of the batch, over all ranks."""
        batch = self._ranks.add_up(self._batch)
        self._errors.mul_(_DECAY).add_((self._fits @ batch * self._fits).sum(-1))
        self._gram.mul_(_DECAY).add_(batch)
        self._episodes.mul_(_DECAY).add_(episodes)

        moments = self._gram / self._gram[-2, -2]
        means, width = moments[-2], len(moments) - 2
        covariance = moments - means[:, None] * means
        # A feature that varies only by rounding must not be scaled up.
        scale = (covariance.diagonal() + 1e-8 * moments.diagonal() + 1e-12)[:width].rsqrt()
        correlation = covariance[:width, :width] * scale[:, None] * scale
        target = (covariance[:width, -1] * scale)[:, None]
        for fit, noise in zip(self._fits, _NOISE, strict=True):
            system = correlation.clone()
            system.diagonal().add_(noise * width / self._episodes)
            weights = torch.cholesky_solve(target, torch.linalg.cholesky(system))[:, 0] * scale
            fit[:width], fit[-2], fit[-1] = weights, means[-1] - weights @ means[:width], -1

        # After one batch all errors are equal, and the first is the most cautious.
        best = self._fits[self._errors.argmin()].float()
        for weight, values in (
            (self._critic.weight, best[None, :-2]),
            (self._critic.bias, best[-2:-1]),
        ):
            weight.copy_(laid_out_as(weight, values))
