"""PPO in one page: distilgpt2 learns to write sentences that a reward model finds positive.

python examples/ppo.py [--steps 16]
"""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rlhf_ext import gae, hf, kl_rewards, ppo_loss, value_loss, whiten

POLICY, JUDGE = (
    "distilbert/distilgpt2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
PROMPTS = ["The film was", "I thought the food", "Sadly, my week", "The best part is"]


def train(steps: int, samples: int, device: str) -> Iterator[tuple[float, float, float, str]]:
    """Yields each step's mean score, its KL, the critic's explained variance and one sample."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(POLICY).to(device)  # In eval mode: no dropout.
    judge = AutoModelForSequenceClassification.from_pretrained(JUDGE).to(device)
    tokenizer, judges_tokenizer = map(AutoTokenizer.from_pretrained, (POLICY, JUDGE))
    tokenizer.pad_token, reference = tokenizer.eos_token, copy.deepcopy(model)
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    # A few of GPT-2's features are huge, so the head scales each by the first batch's statistics.
    scaling = torch.nn.BatchNorm1d(model.config.n_embd, momentum=None, affine=False)
    head = torch.nn.Sequential(scaling, last := torch.nn.Linear(model.config.n_embd, 1)).to(device)
    torch.nn.init.zeros_(last.weight)
    groups = [{"params": model.parameters(), "lr": 2e-5}, {"params": head.parameters(), "lr": 1e-3}]
    optimizer = torch.optim.Adam(groups)

    for _ in range(steps):
        s = hf.sample(
            model,
            **prompts,
            max_new_tokens=20,
            num_samples=samples,
            stop_strings=["."],
            tokenizer=tokenizer,
        )
        mask, cut_off = s.loss_mask, s.truncated
        texts = tokenizer.batch_decode(s.input_ids, skip_special_tokens=True)
        with torch.no_grad():
            read = judges_tokenizer(texts, padding=True, return_tensors="pt").to(device)
            scores = hf.scores(judge, read.input_ids, read.attention_mask).softmax(-1)[:, 1]
            _, old_values, final = hf.logprobs_and_values(model, *s[:3], value_head=head)
            ref_logprobs = hf.logprobs(reference, *s[:3])
        scaling.eval()
        # A response that was cut off gets no score. It is paid the value of its last state.
        rewards, kl = kl_rewards(
            scores, s.logprobs, ref_logprobs, mask, beta=0.02, truncated=cut_off
        )
        advantages, returns = gae(
            rewards, old_values, mask, truncated=cut_off, bootstrap_values=final
        )
        advantages = whiten(advantages, mask)

        for _ in range(2):
            optimizer.zero_grad()
            for rows in hf.micro_batches(s.input_ids, s.attention_mask, max_tokens=512):
                part = (x[rows] for x in s[:3])
                logprobs, values, _ = hf.logprobs_and_values(model, *part, value_head=head)
                # Each loss is divided by the whole batch's tokens, so that the parts add up.
                over: dict[str, Any] = {"mask": mask[rows], "normalizer": mask.sum()}
                policy, _ = ppo_loss(logprobs, s.logprobs[rows], advantages[rows], **over)
                critic, _ = value_loss(values, old_values[rows], returns[rows], **over)
                (policy + critic).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        explained = 1 - (returns - old_values)[mask].var() / returns[mask].var()
        yield scores.mean().item(), kl.mean().item(), explained.item(), texts[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--samples", type=int, default=8, help="responses to each prompt")
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    for step, (score, kl, explained, text) in enumerate(train(args.steps, args.samples, device), 1):
        print(f"step {step}: score {score:.2f}, KL {kl:.1f}, critic {explained:.0%}: {text!r}")
