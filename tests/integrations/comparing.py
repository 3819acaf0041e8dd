"""Holding an adapter against its host, and seeing whose code ran."""

import dataclasses
import functools
from types import SimpleNamespace

import torch

from rlhf_ext.integrations import call_counts
from tests.recording import recorded_calls


def with_ops_seen(run):
    """What `run` returns, and the names of the kernels that it reached."""
    returned = []
    calls = recorded_calls(lambda: returned.append(run()))
    return returned[0], {op.name().partition("::")[2] for op, _ in calls}


def assert_probes_hold(probes):
    """Each agrees with the tested release, and would notice a change of 0.1% in its results."""
    for name, probe in probes.items():
        before = call_counts(), torch.get_rng_state().tolist()
        difference, seen = with_ops_seen(probe.difference)
        assert difference is None, f"{name}: {difference}"
        assert seen, name
        assert before == (call_counts(), torch.get_rng_state().tolist())

        @functools.wraps(probe.theirs)
        def changed(*args, theirs=probe.theirs, **kwargs):
            result = theirs(*args, **kwargs)
            return (1.001 * result[0], *result[1:]) if isinstance(result, tuple) else 1.001 * result

        assert "other results" in dataclasses.replace(probe, theirs=changed).difference(), name


def responses(seed, mask_dtype=torch.bool, shape=(12, 37)):
    """A batch with padding on both sides, holes, an empty row, and tokens past every clamp."""
    torch.manual_seed(seed)
    rows, length = shape
    steps = torch.arange(length)
    begin, end = torch.randint(4, (rows, 1)), torch.randint(length // 2, length + 1, (rows, 1))
    keep = (begin <= steps) & (steps < end)
    keep[::2] &= torch.rand(length) > 0.2
    keep[3] = False
    keep[0, 5:9] = True
    old = -3 * torch.rand(shape)
    new = old + 0.7 * torch.randn(shape)
    new[0, 5:9] += torch.tensor([25.0, -25, 12, -12])
    a, b, c = torch.randn(3, *shape)
    a[0, 5:9] = torch.tensor([1.0, 1, 1, -1])  # Or two huge terms would hide all the others.
    return SimpleNamespace(keep=keep, mask=keep.to(mask_dtype), new=new, old=old, a=a, b=b, c=c)


def exact_responses(mask_dtype=torch.bool):
    """`responses` in float64, for losses whose terms nearly cancel."""
    batch = responses(0, mask_dtype)
    for name in ("new", "old", "a", "b", "c"):
        setattr(batch, name, getattr(batch, name).double())
    return batch


def _leaves(result):
    if isinstance(result, dict):
        return [x for key in sorted(result) for x in (key, *_leaves(result[key]))]
    if isinstance(result, tuple | list):
        return [x for part in result for x in _leaves(part)]
    return [result]


def _outcome(call, function, trained, where):
    leaf = None if trained is None else trained.detach().clone().requires_grad_()
    found = _leaves(call(function) if leaf is None else call(function, leaf))
    if leaf is not None:
        generator = torch.Generator().manual_seed(0)
        outputs = [x for x in found if torch.is_tensor(x) and x.requires_grad]
        factors = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in outputs]
        found += torch.autograd.grad(outputs, leaf, factors)
    if where is None:
        return found
    return [x[where] if torch.is_tensor(x) and x.shape == where.shape else x for x in found]


def assert_agrees(ours, theirs, call, trained=None, *, served=True, where=None):
    """`call(function[, a leaf like trained])` gives the same types, values and gradients of both.

    Unless `served`, ours must leave the call to the host, and so match it bit for bit.
    """
    found, seen = with_ops_seen(lambda: _outcome(call, ours, trained, where))
    expected, theirs_seen = with_ops_seen(lambda: _outcome(call, theirs, trained, where))
    assert (bool(seen), theirs_seen) == (served, set())
    for x, y in zip(found, expected, strict=True):
        assert type(x) is type(y)
        if not isinstance(y, float | torch.Tensor):
            assert x == y
            continue
        x, y = torch.as_tensor(x), torch.as_tensor(y)
        assert x.requires_grad == y.requires_grad
        if y.dtype == torch.bool:
            assert torch.equal(x, y)
            continue
        error = 0 if not served else 1e-5 if y.element_size() > 2 else 4 * torch.finfo(y.dtype).eps
        sizes = y.detach().double().nan_to_num(0, 0, 0).abs()
        # A host that works in 16 bits rounds at the size of its largest term. Elsewhere that
        # scale would let one huge token hide the rest.
        rtol, scale = (error, sizes.mean()) if y.element_size() > 2 else (0, sizes.max())
        torch.testing.assert_close(x, y, rtol=rtol, atol=error * scale.item(), equal_nan=True)
