import pytest
import torch

from rlhf_ext._runs import Adam, Ranks


@pytest.mark.parametrize("form", ["tensorflow", "pytorch"])
def test_against_the_published_rule(form):
    layer = torch.nn.Linear(5, 1, bias=False, dtype=torch.float64)
    adam = Adam(layer, form, None, Ranks())
    wanted, m, v = layer.weight.detach().clone(), 0, 0
    for t in range(1, 6):
        # From far below eps to far above it.
        layer.weight.grad = g = torch.randn_like(wanted) * torch.logspace(-7, 0, 5)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        if form == "tensorflow":
            wanted -= 0.1 * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * m / (v.sqrt() + 1e-5)
        else:
            wanted -= 0.1 * m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-5)
        adam.step(0.1)
        torch.testing.assert_close(layer.weight.detach(), wanted)


def test_clipping():
    layer = torch.nn.Linear(2, 1, bias=False)
    adam = Adam(layer, "pytorch", 1.0, Ranks())
    layer.weight.grad = torch.tensor([[3.0, 4.0]])
    assert adam.step(0.1) == 5
    torch.testing.assert_close(adam.moments("weight")["exp_avg"], torch.tensor([[0.06, 0.08]]))
