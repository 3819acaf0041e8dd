"""`rlhf-ext train`: a whole run, from loading the models to saving the result."""

import itertools
import json
import os
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._ppo import PPOTrainer
from rlhf_ext.train._prompts import OPENINGS, hold_out, read_prompts
from rlhf_ext.train._rewards import Sentiment

_SENTENCE_ENDS = (".", "!", "?")
_EVALUATION_BATCHES = 6
_SAMPLES_SHOWN = 6


def run(
    out: Path, model_name: str | None, prompts: Path | None, steps: int | None, seed: int
) -> None:
    # Everything that can be refused quickly comes before the slow imports and downloads.
    steps = PPOConfig.steps if steps is None else steps
    config = PPOConfig(steps=steps, seed=seed, stop_strings=_SENTENCE_ENDS)
    training, held_out = hold_out(read_prompts(prompts or OPENINGS), seed)
    _claim(out)

    from tqdm import tqdm

    device = "cuda" if torch.cuda.is_available() else "cpu"
    default = "openai-community/gpt2" if device == "cuda" else "distilbert/distilgpt2"
    model_name = model_name or default
    print(f"Training {model_name} on {device} to write positive sentences.", flush=True)
    model, tokenizer = _load("AutoModelForCausalLM", model_name, device)
    trainer = PPOTrainer(model, tokenizer, _sentiment(device), config)
    run_steps = trainer.train(training)
    before = _evaluate(trainer, held_out or training)

    with (out / "metrics.jsonl").open("x", encoding="utf-8") as log:
        try:
            with tqdm(total=config.steps, unit="step") as bar:
                for metrics in run_steps:
                    print(json.dumps(metrics), file=log, flush=True)
                    status = f"score {metrics['score']:.2f}, KL {metrics['kl']:.2f}"
                    bar.set_postfix_str(status, refresh=False)
                    bar.update()
        finally:
            # Also after Ctrl-C or an error: what was learned until then is worth having.
            _save(model, tokenizer, out)
            print(f"The model is in {out / 'model'}, and the metrics in {log.name}.", flush=True)

    source = f"{len(held_out)} prompts held out" if held_out else "the training prompts"
    _report(before, _evaluate(trainer, held_out or training), source)


def _claim(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, but {out} is a file")
    for name in ("metrics.jsonl", "model"):
        if (out / name).exists():
            raise ValueError(f"{out} already holds a run ({name}): choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK | os.X_OK):
        raise ValueError(f"{out} is not writable: choose another --out")


def _load(auto_class: str, name: str, device: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)
        return model.to(device), transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(f"could not load the model {name}: {str(error)[:400]}") from error


def _sentiment(device: str) -> Sentiment:
    return Sentiment(*_load("AutoModelForSequenceClassification", Sentiment.MODEL, device))


def _save(model: Any, tokenizer: Any, out: Path) -> None:
    # Renamed when whole, so that `model` is never half written.
    partial = out / "model.partial"
    model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    partial.rename(out / "model")


@dataclass(frozen=True)
class _Response:
    prompt: str
    text: str
    score: float
    kl: float
    cut_off: bool


def _evaluate(trainer: PPOTrainer, prompts: list[str]) -> list[_Response]:
    endless = itertools.cycle(prompts)
    responses: list[_Response] = []
    for _ in range(_EVALUATION_BATCHES):
        r = trainer.rollout(list(itertools.islice(endless, trainer.config.batch_size)))
        cut_off = [stop == "length" for stop in r.stops]
        responses += map(
            _Response, r.prompts, r.responses, r.scores.tolist(), r.kl.tolist(), cut_off
        )
    return responses


def _report(before: list[_Response], after: list[_Response], source: str) -> None:
    for old, new in zip(before[:_SAMPLES_SHOWN], after, strict=False):
        print(f"\n{_printable(old.prompt)} ...")
        for label, response in (("before", old), ("after", new)):
            ending = " [cut off]" if response.cut_off else ""
            print(f"  {label:<6} {response.score:+5.1f}  {_printable(response.text)}{ending}")

    print(f"\n{len(after)} responses to {source}:")
    print("          positive   score     KL   cut off")
    for label, responses in (("before", before), ("after", after)):
        columns = zip(*((r.score > 0, r.score, r.kl, r.cut_off) for r in responses), strict=True)
        positive, score, kl, cut_off = map(statistics.fmean, columns)
        print(f"  {label:<6} {positive:9.0%} {score:+7.2f} {kl:6.2f} {cut_off:9.0%}")


def _printable(text: str) -> str:
    """On one line, with nothing that the terminal cannot show or would take for a command."""
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text.strip())
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)
