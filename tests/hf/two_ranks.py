"""Run on two ranks, whose batches share differently: `hf` under DDP and FSDP2."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from rlhf_ext import hf, reference
from rlhf_ext._runs import Ranks
from rlhf_ext._runs._sharding import whole
from rlhf_ext._torch_private import release_at_exit
from tests.hf import test_critics as critics
from tests.hf.families import alone, batch, own_logprobs, tiny
from tests.hf.test_logprobs import LONGROPE, assert_close, with_lora


def ddp(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def fsdp(model, mesh):
    for part in reversed(list(model.modules())):
        if type(part).__name__.endswith(("DecoderLayer", "Block")):
            fully_shard(part, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


def fsdp_with_a_head_of_its_own(model, mesh):
    fully_shard(model.lm_head, mesh=mesh)
    return fsdp(model, mesh)


def recomputing():
    model = tiny("llama", tie_word_embeddings=True).train()
    model.gradient_checkpointing_enable()
    return model


MODELS = {
    "llama": lambda: tiny("llama"),
    "recomputing": recomputing,
    "lfm2": lambda: tiny("lfm2"),
    "qwen3_next": lambda: tiny("qwen3_next"),
    "bloom": lambda: tiny("bloom"),  # It raises in the probe.
    "lora": lambda: with_lora(tiny("llama"), target_modules=["q_proj", "lm_head"]),
    # The ranks have different numbers of rows past the switch.
    "phi3": lambda: tiny("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=18),
}


def check(name, wrap, mesh, distil):
    torch.manual_seed(0)
    model, teacher = MODELS[name](), tiny("gemma2")
    distinct = torch.randint(3, 60, (3, 14))
    batches = [batch(), (distinct, torch.ones_like(distinct), torch.ones_like(distinct))]
    batches += [batch(1), (distinct, torch.ones_like(distinct), torch.zeros_like(distinct))]
    plain = copy.deepcopy(model)
    if distil:
        tables = [[own_logprobs(m, *given) for m in (plain, teacher)] for given in batches]
        expected = [reference.token_divergence(ours, theirs.detach()) for ours, theirs in tables]
    else:
        expected = [alone(plain, *given) for given in batches]
    (sum(x.sum() for x in expected) / 200).backward()

    wrapped, teacher = wrap(model, mesh), fsdp(teacher, mesh) if distil else None
    kinds = [type(weight) for weight in model.parameters()]
    hf.explain(wrapped)
    assert [type(weight) for weight in model.parameters()] == kinds
    for given, wanted in list(zip(batches, expected, strict=True))[dist.get_rank() :: 2]:
        found = hf.divergence(wrapped, teacher, *given) if distil else hf.logprobs(wrapped, *given)
        assert_close(found, wanted)
        (found.sum() / 100).backward()
    assert_close(
        *([whole(w.grad) for w in m.parameters() if w.requires_grad] for m in (model, plain))
    )


def halves(compute, model):
    """This rank's results, after backward. A model with no wrapper runs both ranks' batches."""
    distinct = torch.arange(42).view(3, 14) + 3
    batches = [batch(), (distinct, distinct > 0, distinct > 0), batch(1), [x[:0] for x in batch()]]
    is_plain = not any(map(is_wrapped, model.modules()))
    results = []
    for given in batches[:3] if is_plain else batches[dist.get_rank() :: 2]:
        results.append(compute(model, *given))
        (sum(x.sum() for x in results[-1]) / (200 if is_plain else 100)).backward()
    return results[dist.get_rank() :: 2] if is_plain else results[: 2 - dist.get_rank()]


def is_wrapped(module):
    return hasattr(module, "reshard") or hasattr(module, "no_sync")


def check_classifying(wrap, mesh, build, ours, theirs):
    torch.manual_seed(0)
    plain = copy.deepcopy(model := build())
    assert_close(halves(ours, wrap(model, mesh)), halves(theirs, plain))
    trained = [(a, b) for a, b in zip(model.parameters(), plain.parameters(), strict=True)]
    trained = [(whole(a.grad), b.grad) for a, b in trained if b.grad is not None]
    assert trained
    assert_close(*zip(*trained, strict=True))


def check_values_and_scores(wrap, mesh):
    torch.manual_seed(0)
    head = torch.nn.Linear(32, 1)
    for name in ("recomputing", "lora", "qwen3_next"):
        check_classifying(
            wrap,
            mesh,
            MODELS[name],
            lambda model, *given: hf.logprobs_and_values(model, *given, value_head=head)[1:],
            lambda model, *given: critics.head_values(model, head, *given),
        )
    for how in ("lora", "recomputing", "hooked"):
        check_classifying(
            wrap,
            mesh,
            lambda how=how: critics.prepared(critics.critic_of("llama"), how),
            hf.values,
            critics.critic_values,
        )
        check_classifying(
            wrap,
            mesh,
            lambda how=how: critics.prepared(
                critics.classifier_of("llama", pad_token_id=None), how
            ),
            lambda model, *given: [hf.scores(model, *given[:2])],
            lambda model, *given: [critics.own_scores(model, *given[:2])],
        )


def check_micro_batches(group):
    for count in (1, 5):  # The other rank needs 4.
        rows = count if dist.get_rank() else 4
        ids = torch.arange(rows)[:, None].expand(-1, 2 if dist.get_rank() else 10)
        parts = hf.micro_batches(ids, max_tokens=10, process_group=group)
        assert len(parts) == 4
        assert sorted(torch.cat(parts).tolist()) == list(range(rows))
        assert sum(len(part) > 0 for part in parts) == min(rows, 4)


if __name__ == "__main__":
    ranks = Ranks()
    mesh = dist.device_mesh.DeviceMesh.from_group(ranks.group, "cpu")
    release_at_exit(mesh)
    for wrap in (ddp, fsdp, fsdp_with_a_head_of_its_own):
        for name in MODELS if wrap is not fsdp_with_a_head_of_its_own else ["llama"]:
            print(name, wrap.__name__, flush=True)
            check(name, wrap, mesh, distil=False)
        check("llama", wrap, mesh, distil=True)
    for wrap in (ddp, fsdp):
        check_values_and_scores(wrap, mesh)
    check_micro_batches(ranks.group)
    print("all agree")
