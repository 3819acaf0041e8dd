"""The newest TRL's distillation trainers with the patch and without, and its default GRPO loss."""

import importlib
import re

import pytest
import torch
import trl
from datasets import Dataset
from trl.experimental import gkd, gold, iw_opd

import rlhf_ext
from build_tools.graph import ROOT
from rlhf_ext.integrations import call_counts
from rlhf_ext.integrations import trl as adapter
from tests.integrations.comparing import assert_agrees, assert_probes_hold, exact_responses
from tests.integrations.processes import run_python
from tests.integrations.test_trl_objectives import GROUP, ROWS, SCORES, trainer
from tests.lm.templates import tokenizer_of
from tests.train import toys

VOCABULARY, PADDED = 258, 288
EXPERIMENTAL = {
    "GKD": (gkd, {"max_new_tokens": 6}),
    "GOLD": (gold, {"max_completion_length": 6}),
    "IWOPD": (
        iw_opd,
        {"max_completion_length": 6, "distillation_objective": "jsd", "loss_top_k": 0},
    ),
}


@pytest.fixture(autouse=True)
def _unpatched_afterwards():
    yield
    adapter.unpatch()


def test_the_probes():
    for target in adapter._DISTILLATION:
        importlib.import_module(target.partition(":")[0])
    adapter.patch()
    assert adapter._PATCH.applied.keys() >= adapter._DISTILLATION.keys()
    assert_probes_hold({target: adapter._HOST.probes[target] for target in adapter._DISTILLATION})


def test_a_trainer_that_is_imported_after_the_patch_gets_it():
    done = run_python(
        "-c",
        "import sys; from rlhf_ext.integrations import trl; trl.patch()\n"
        "assert not {'trl.trainer.distillation_trainer', 'trl.experimental'} & {*sys.modules}\n"
        "from trl.experimental.gkd import GKDTrainer\n"
        "print(GKDTrainer.generalized_jsd_loss.__module__); trl.unpatch()\n"
        "print(GKDTrainer.generalized_jsd_loss.__module__)",
    )
    assert [line.partition(".")[0] for line in done.stdout.split()] == ["rlhf_ext", "trl"]
    assert "patched GKDTrainer.generalized_jsd_loss too" in done.stderr


def trained(method, beta, out, vocab_size):
    """The change in each weight, and the last metrics."""
    torch.manual_seed(0)
    options = {"final_logit_softcapping": 2.0, "head_dim": 8, "initializer_range": 0.3}
    # GOLD takes only byte-level tokenizers.
    tokenizer = tokenizer_of("{% for m in messages %}{{ m.content }} {% endfor %}")
    tokenizer.pad_token, rows = tokenizer.eos_token, {"prompt": toys.PROMPTS}
    student = toys.of_family("llama", vocab_size=PADDED, unpadded_vocab_size=vocab_size)
    teacher = toys.of_family("gemma2", vocab_size=PADDED, **options)
    teacher.config.name_or_path = (
        out / "teacher"
    )  # IW-OPD loads the teacher's tokenizer from there.
    tokenizer.save_pretrained(out / "teacher")
    common = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    # Adam would blow the rounding of a gradient near 0 up to a whole step.
    common |= {"optim": "sgd", "learning_rate": 0.1, "max_steps": 3, "logging_steps": 1}
    common |= {"per_device_train_batch_size": 4, "beta": beta, "temperature": 0.8}
    if method == "Distillation":
        make, config = (
            trl.DistillationTrainer,
            trl.DistillationConfig(out, max_completion_length=6, **common),
        )
    else:
        module, settings = EXPERIMENTAL[method]
        make = getattr(module, f"{method}Trainer")
        config = getattr(module, f"{method}Config")(out, **settings, **common)
        turns = [[("user", prompt), ("assistant", "good cat")] for prompt in toys.PROMPTS]
        rows = {"messages": [[{"role": r, "content": c} for r, c in row] for row in turns]}
    made = make(
        model=student,
        teacher_model=teacher,
        args=config,
        train_dataset=Dataset.from_dict(rows),
        processing_class=tokenizer,
    )
    before = {name: weight.clone() for name, weight in student.state_dict().items()}
    made.train()
    logged = {key: value for row in made.state.log_history for key, value in row.items()}
    metrics = {key: logged[key] for key in ("loss", "entropy") if key in logged}
    return {name: x - before[name] for name, x in student.state_dict().items()}, metrics


@pytest.mark.parametrize(
    ("method", "beta", "vocab_size"),
    [
        *[(method, beta, None) for method in ("Distillation", "GKD") for beta in (0.0, 0.5, 1.0)],
        ("Distillation", 0.5, VOCABULARY),  # The other rows of the output layers are padding.
        ("GOLD", 0.5, None),
        ("IWOPD", 0.5, None),
    ],
)
def test_it_trains_the_same_when_patched(tmp_path, method, beta, vocab_size):
    counted = "trl._chunked_divergence_loss"
    if method in EXPERIMENTAL:
        counted = f"trl.{method}Trainer.generalized_jsd_loss"
    changes, metrics = trained(method, beta, tmp_path, vocab_size)
    adapter.patch(sampling=False)
    before = call_counts().get(counted, {}).get("served", 0)
    found = trained(method, beta, tmp_path, vocab_size)
    assert call_counts()[counted]["served"] == before + 3
    assert max(x.abs().max() for x in changes.values()) > 1e-3
    torch.testing.assert_close(found[0], changes, rtol=1e-3, atol=1e-6)
    assert found[1] == pytest.approx(metrics, rel=1e-4)


def test_the_docs_calls_are_the_default_grpo_loss(tmp_path):
    page = (ROOT / "docs" / "methods.md").read_text("utf-8")
    calls = re.search(r"```python\n(A = group_advantages.*?)```", page, re.S)[1]
    made, batch = trainer(tmp_path), exact_responses(torch.int64)
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids"], batch.mask) | {
        "completion_mask": batch.mask,
        "advantages": made._generate_and_score_completions(list(made.train_dataset))["advantages"],
        "old_per_token_logps": batch.old,
        "ref_per_token_logps": batch.old + batch.b,
        "num_items_in_batch": batch.mask.sum(),
    }

    made.beta = 0.04  # Set in the config, it would have a reference model loaded by name.

    def theirs(new):
        made.logprobs = new
        return made._compute_loss(made.model, inputs)

    def ours(new):
        names = vars(rlhf_ext) | {"new": new, "old": batch.old, "ref": batch.old + batch.b}
        names |= {"scores": SCORES, "ids": torch.arange(ROWS) // GROUP, "beta": 0.04}
        exec(calls, names := names | {"mask": batch.mask, "count": batch.mask.sum()})
        return names["loss"]

    within_limit = batch.old + (batch.new - batch.old).clamp(-3, 3)
    assert_agrees(ours, theirs, lambda f, leaf: f(leaf), within_limit)
