"""Run on two ranks, whose rows end at different times: `hf.sample` under DDP and FSDP2."""

import copy

import torch
import torch.distributed as dist

from rlhf_ext import hf
from rlhf_ext._runs import Ranks
from rlhf_ext._torch_private import release_at_exit
from tests.hf.families import prompts
from tests.hf.test_logprobs import assert_close
from tests.hf.two_ranks import MODELS, ddp, fsdp
from tests.hf.watching import trusted


def as_zero_3(model, mesh):
    """Every pass is a collective, as under DeepSpeed's ZeRO-3."""
    next(model.parameters()).ds_process_group = dist.group.WORLD
    model.get_input_embeddings().register_forward_pre_hook(trusted(lambda *_: dist.barrier()))
    return model


def check(name, wrap, mesh):
    torch.manual_seed(0)
    model, rank = MODELS[name](), dist.get_rank()
    given = [x[: (5, 1)[rank]] for x in prompts()]
    options = {"max_new_tokens": (16, 3)[rank], "num_samples": 2, "seed": rank, "max_rows": 4}
    expected = hf.sample(copy.deepcopy(model), *given, eos_token_id=range(3, 9), **options)

    wrapped = wrap(model, mesh)
    kinds = [type(weight) for weight in model.parameters()]
    for in_inference_mode in (True, False):
        with torch.inference_mode(in_inference_mode):
            samples = hf.sample(wrapped, *given, eos_token_id=range(3, 9), **options)
        assert_close(samples, expected)
        assert [type(weight) for weight in model.parameters()] == kinds
        logprobs = hf.logprobs(wrapped, *(x.clone() for x in samples[:3]))
        assert [type(weight) for weight in model.parameters()] == kinds
        logprobs.sum().backward()
        assert_close(logprobs, samples.logprobs)


if __name__ == "__main__":
    mesh = dist.device_mesh.DeviceMesh.from_group(Ranks().group, "cpu")
    release_at_exit(mesh)
    for wrap in (ddp, fsdp, as_zero_3):
        for name in ("lora", "lfm2", "phi3") if wrap is not ddp else ["llama"]:
            print(name, wrap.__name__, flush=True)
            check(name, wrap, mesh)
    print("all agree")
