"""Each built-in loss against TRL's own trainer, on one device, where its batch is our step."""

import pytest
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.objectives.plain import pair_rows
from tests.objectives.trainers import trainer_of
from tests.tiny import VOCAB, save_model, save_rows

STEPS, BATCH, LR, EOS = 5, 4, 1e-3, 2
PAIRS = [row for row in pair_rows(30) if row["chosen_ids"] != row["rejected_ids"]][: STEPS * BATCH]
SIMPO = {"loss_type": "simpo", "beta": 2.0}
CASES = {
    "objective=dpo": ("DPO", {}),
    **{f"objective=dpo objective.loss={loss}": ("DPO", {"loss_type": [loss]}) for loss in ("hinge", "apo_zero")},
    **{
        f"objective=dpo objective.beta=0.5 objective.loss={loss}": ("DPO", {"loss_type": [loss], "beta": 0.5})
        for loss in ("ipo", "sigmoid_norm")
    },
    "objective=dpo objective.sft_weight=0.3": ("DPO", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    "objective=orpo": ("ORPO", {}),
    "objective=simpo objective.beta=2": ("CPO", SIMPO | {"cpo_alpha": 0}),
    "objective=simpo objective.beta=2 objective.gamma=1 objective.sft_weight=1": ("CPO", SIMPO | {"simpo_gamma": 1}),
    "objective=kto": ("KTO", {}),
}


def as_text(tokens):
    return "".join(f" t{token}" for token in tokens)


def trl_lines(name, options, base, rows, folder):
    """TRL tokenises for itself, with a word for each token, and adds the end token."""
    import trl
    from trl.experimental import cpo, orpo

    words = {"<pad>": 0, "<unk>": 1, "</s>": EOS} | {f"t{token}": token for token in range(3, VOCAB)}
    backend = Tokenizer(models.WordLevel(words, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    module = {"ORPO": orpo, "CPO": cpo}.get(name, trl)
    settings = getattr(module, f"{name}Config")(
        output_dir=folder,
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        learning_rate=LR,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    try:
        trainer = getattr(module, f"{name}Trainer")(
            model=model, args=settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
        )
        trainer.train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    return [line for line in trainer.state.log_history if "loss" in line]


@pytest.mark.parametrize("settings", CASES)
def test_five_steps_are_trls(tmp_path, settings):
    name, options = CASES[settings]
    ours = [row | {side: [*row[side], EOS] for side in ("chosen_ids", "rejected_ids")} for row in PAIRS]
    theirs = [{side: as_text(row[f"{side}_ids"]) for side in ("prompt", "chosen", "rejected")} for row in PAIRS]
    if name == "KTO":
        marks = [{"label": number % 3 > 0} for number in range(len(PAIRS))]
        ours = [
            {"input_ids": asked + reply, "labels": [-100] * len(asked) + reply} | mark
            for (asked, reply), mark in zip(
                ((row["prompt_ids"], row["chosen_ids"]) for row in ours), marks, strict=True
            )
        ]
        theirs = [
            {"prompt": row["prompt"], "completion": row["chosen"]} | mark
            for row, mark in zip(theirs, marks, strict=True)
        ]
        order = Dataset.from_dict({"at": range(len(ours))}).shuffle(seed=42)["at"]  # TRL's one shuffle
        ours = [ours[at] for at in order]
    base, data = save_model(tmp_path / "base"), save_rows(tmp_path / "rows.jsonl", ours)
    trainer = trainer_of(base, data, *settings.split(), f"train.batch_size={BATCH}", f"optim.lr={LR}")

    got, expected = [trainer.step(step + 1) for step in range(STEPS)], trl_lines(name, options, base, theirs, tmp_path)
    assert max(len(step.groups) for step in got) > 1, "the steps had one micro-batch each"
    assert [step.loss for step in got] == pytest.approx([line["loss"] for line in expected], abs=1e-5)
    assert [step.grad_norm for step in got] == pytest.approx([line["grad_norm"] for line in expected], rel=1e-4)
    margins = {at: line["rewards/margins"] for at, line in enumerate(expected) if "rewards/margins" in line}
    assert len(margins) >= STEPS - 1  # TRL's KTO has none for a step of one kind
    assert {at: got[at].measures["reward_margin"] for at in margins} == pytest.approx(margins, abs=1e-5)
    if name in ("DPO", "KTO"):  # the others report them by token
        logprobs = [line.get("logps/rejected", 0) for line in expected]
        assert [step.measures.get("rejected_logprob", 0) for step in got] == pytest.approx(logprobs, rel=1e-5)
    if name == "DPO":  # TRL counts the first step's ties as losses
        accuracies = [0.5] + [line["rewards/accuracies"] for line in expected[1:]]
        assert [step.measures["reward_accuracy"] for step in got] == accuracies
    if name == "KTO":
        assert any(line["kl"] > 1e-3 for line in expected), "the mismatches played no part"
