"""A vocabulary sharded over gloo ranks, and the output layer under FSDP2."""

import copy
import datetime
import itertools
import os
import re

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import rlhf_ext
from build_tools.graph import ROOT
from rlhf_ext import _backend, reference
from tests import emulation
from tests.batches import Batch, draw_options
from tests.calls import FROM_HIDDEN, FROM_LOGITS, KINDS, arguments, results
from tests.ops.test_linear import VOCABULARY, shrink
from tests.train import toys

CUTS = {2: [0, 30, VOCABULARY], 3: [0, 1, 12, VOCABULARY]}
AXES = {"logits": -1, "weight": 0, "bias": 0}
AXES |= {f"teacher_{key}": axis for key, axis in AXES.items()} | {"ref_logits": -1}


def own_slice(x, key):
    start, end = CUTS[dist.get_world_size()][dist.get_rank() :][:2]
    return x.narrow(AXES[key], start, end - start) if key in AXES else x


def sharded(given):
    start = CUTS[dist.get_world_size()][dist.get_rank()]
    own = {key: own_slice(x, key) for key, x in given.items()}
    return own | {"process_group": dist.group.WORLD, "vocab_start": start}


def check(function, name, seed):
    """Values and all gradients equal those of the whole vocabulary."""
    batch = Batch((3, 9), seed)
    given = arguments(name, vocabulary=VOCABULARY)
    if name == "linear_divergence":
        options = {"kind": KINDS[seed // 4], "softcap": batch.choose(None, 5.0)}
    else:
        given["tokens"], options = draw_options(batch, VOCABULARY)
    if name.startswith("linear"):  # A rank with a small slice has room for more positions.
        options["keep_bytes"] = batch.choose(None, 0, 1000, 3500)
    given |= options | {"mask": batch.mask}
    as_if = name if batch.choose(True, False) else "token_logprobs"  # Or the weight is frozen.
    expected = results(getattr(reference, name), as_if, given)
    found = results(function, as_if, sharded(given))
    for i, key in enumerate(list(given)[: len(found) - 1 - name.endswith("entropy")]):
        expected[-1 - i] = own_slice(expected[-1 - i], key)
    torch.testing.assert_close(found, expected)


def check_every_method(module):
    for name, seed in itertools.product(
        [*FROM_LOGITS, *FROM_HIDDEN, "linear_divergence"], range(12)
    ):
        with pytest.MonkeyPatch.context() as patch:
            shrink(patch, (100, 30, 4)[seed % 3], 8)
            check(getattr(module, name), name, seed)


def check_centring(module):
    """All ranks take off the same row, which is the whole vocabulary's mean."""
    given = arguments("linear_logprobs", vocabulary=VOCABULARY)
    given["weight"] = given["weight"] + 100 + torch.arange(VOCABULARY)[:, None] / 10
    with torch.autocast("cpu", torch.bfloat16):
        both = [module.linear_logprobs(**x, float32_logits=True) for x in (sharded(given), given)]
    torch.testing.assert_close(*both)


def check_second_derivatives():
    given = arguments("linear_logprobs", dtype=torch.float64, vocabulary=VOCABULARY)

    def second(given):
        hidden, weight = (given[key].requires_grad_() for key in ("hidden", "weight"))
        total = sum(map(torch.sum, rlhf_ext.linear_logprobs_and_entropy(**given)))
        (first,) = torch.autograd.grad(total, hidden, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (hidden, weight))

    found, expected = second(sharded(given)), second(given)
    torch.testing.assert_close(found, (expected[0], own_slice(expected[1], "weight")))


def check_what_travels():
    """However large the vocabulary, no message is larger than the gradient of `hidden`."""
    hidden, weight = (torch.randn(rows, 32, requires_grad=True) for rows in (27, 5000))
    sizes, all_reduce = [], dist.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dist, "all_reduce", lambda x, **k: sizes.append(x.numel()) or all_reduce(x, **k)
        )
        found = rlhf_ext.linear_logprobs_and_entropy(
            hidden, weight, torch.arange(27), process_group=dist.group.WORLD
        )
        sum(found).sum().backward()
    assert max(sizes) == hidden.numel()


def check_errors(module, raises):
    for name in ("token_logprobs", "linear_logprobs"):
        given = sharded(arguments(name, vocabulary=VOCABULARY) | {"mask": None})
        too_large = given["tokens"].index_fill(1, torch.tensor(4), VOCABULARY)
        for change, message in [
            ({"vocab_start": None}, "slices must cover the vocabulary once"),
            ({"tokens": too_large}, r"tokens must be in \[0, 37\)"),
        ]:
            if raises:
                with pytest.raises(ValueError, match=message):
                    getattr(module, name)(**given | change)
            else:
                assert getattr(module, name)(**given | change)[:, 4].isnan().all()


def check_dtensors(mesh):
    for name in (
        "exact_kl",
        "token_divergence",
        "linear_divergence",
        FROM_LOGITS[1],
        FROM_HIDDEN[1],
    ):
        given = arguments(name, vocabulary=VOCABULARY)
        places = {key: Shard(axis % given[key].dim()) for key, axis in AXES.items() if key in given}
        spread = {
            key: distribute_tensor(x, mesh, [places.get(key, Replicate())])
            for key, x in given.items()
            if torch.is_tensor(x)
        }
        found = results(getattr(rlhf_ext, name), name, given | spread)
        made = 1 + name.endswith("entropy")
        assert [type(x) for x in found] == [torch.Tensor] * made + [DTensor] * (len(found) - made)
        if name in ("exact_kl", "token_divergence"):
            with pytest.raises(TypeError, match="DTensors of one shape that are sharded alike"):
                getattr(rlhf_ext, name)(**given | {"logits": spread["logits"]})
        whole = [x.full_tensor() if isinstance(x, DTensor) else x for x in found]
        torch.testing.assert_close(whole, results(getattr(reference, name), name, given))
    with pytest.raises(TypeError, match="call this op inside the sharded module's forward"):
        rlhf_ext.linear_logprobs(**given | {"weight": spread["weight"]})
    by_columns = distribute_tensor(given["weight"], mesh, [Shard(1)])
    with pytest.raises(ValueError, match="weight must be sharded on axis 0 alone"):
        rlhf_ext.linear_logprobs(**given | spread | {"weight": by_columns, "bias": None})


def check_the_docs(mesh):
    page = (ROOT / "docs" / "vocabulary.md").read_text("utf-8")
    parallel, fsdp = re.findall(r"```python\n(from torch.distributed.*?)```", page, re.S)
    given = arguments("linear_logprobs", vocabulary=VOCABULARY)
    given = {key: given[key] for key in ("hidden", "weight", "bias", "tokens", "mask")}
    head = torch.nn.Linear(4, VOCABULARY)
    head.load_state_dict({key: given[key] for key in ("weight", "bias")})
    expected = results(reference.linear_logprobs, "linear_logprobs", given)
    names = {"torch": torch, "rlhf_ext": rlhf_ext, "mesh": mesh, "head": head, **given}
    given["hidden"].requires_grad_()
    exec(parallel, names)
    names["logprobs"].sum().backward()
    gradients = [x.grad.full_tensor() for x in (head.bias, head.weight)]
    torch.testing.assert_close([names["logprobs"], *gradients, given["hidden"].grad], expected)

    whole, ids = toys.of_family("llama", tie_word_embeddings=True), torch.randint(8, (3, 10))
    model = copy.deepcopy(whole)
    exec(fsdp, names := names | {"model": model, "input_ids": ids})
    expected = reference.token_logprobs(whole(ids).logits[:, :-1], ids[:, 1:], given["mask"])
    (names["logprobs"].sum() + expected.sum()).backward()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    found = names["logprobs"], model.lm_head.weight.grad.full_tensor()
    torch.testing.assert_close(found, (expected, whole.lm_head.weight.grad), rtol=1e-4, atol=1e-4)


def run_rank(rank, ranks, rendezvous):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", rendezvous, timeout, world_size=ranks, rank=rank)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for module in (rlhf_ext, reference):
        check_every_method(module)
        check_centring(module)
        check_errors(module, raises=True)
    check_second_derivatives()
    check_what_travels()
    mesh = init_device_mesh("cpu", (ranks,))
    check_dtensors(mesh)
    check_the_docs(mesh)
    for name in (FROM_LOGITS[1], FROM_HIDDEN[0], "linear_divergence") if ranks == 2 else ():
        check(torch.compile(getattr(rlhf_ext, name), fullgraph=True, backend="aot_eager"), name, 0)
    _backend.ops, _backend.on_host = emulation.ops(), lambda _: False
    check_every_method(rlhf_ext)
    check_errors(rlhf_ext, raises=False)
    dist.barrier()
    os._exit(0)  # Compiled code keeps gloo's threads, which can abort Python as it shuts down.


@pytest.mark.slow
@pytest.mark.parametrize("ranks", CUTS)
def test_uneven_slices_give_what_the_whole_vocabulary_gives(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    emulation.library()  # Built once here, not by all ranks at the same time.
    torch.multiprocessing.spawn(run_rank, (ranks, f"file://{tmp_path / 'rendezvous'}"), ranks)
