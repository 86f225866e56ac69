"""A YAML for TRL's command or scripts. The defaults are those of TRL 1.20; older names are read too."""

import re
from pathlib import Path

from shardwise.errors import UserError
from shardwise.importers import lora, trainer
from shardwise.importers.accelerate import LAUNCH, read_accelerate
from shardwise.importers.batch import PACKING, PROCESSES
from shardwise.importers.draft import Draft
from shardwise.importers.keys import OFF, Key, Keys
from shardwise.importers.sources import Source, loaded_source, set_data
from shardwise.importers.tables import (
    Table,
    apply,
    by_value,
    count_to,
    lacking,
    needless,
    refused,
    switch,
    to,
    under,
    unsupported,
    when_on,
)
from shardwise.spec.tables import OBJECTIVES

SIGNS = ("model_name_or_path", "dataset_name", "per_device_train_batch_size", "num_train_epochs", "lr_scheduler_type")

_DEFAULTS = trainer.DEFAULTS | {
    "data.max_length": 1024,
    "data.overflow": "truncate",
    "method.dropout": 0.05,
    "method.alpha": 32,
    "method.targets": ["q_proj", "v_proj"],  # peft's, for Llama, Mistral and Qwen
}
_PREFERENCE = {"optim.lr": "1e-6"}
_DEFAULTS_BY_OBJECTIVE: dict[str, dict[str, object]] = {
    "sft": {"optim.lr": "2e-5", "data.train_on": "all"},
    "simpo": {**_PREFERENCE, "objective.sft_weight": 1},
    "kto": {**_PREFERENCE, "train.shuffle": "false"},
}

_KIND: Table = {
    "num_generations reward_funcs reward_weights use_vllm vllm_* num_iterations kl_coef num_ppo_epochs "
    "reward_model_path reward_model_name_or_path total_episodes": refused("reinforcement learning", trainer.LAUNCH_IT),
    "center_rewards_coefficient": trainer.REWARD_MODEL,
    "teacher_model_name_or_path lmbda": refused("distillation", trainer.LAUNCH_IT),
    "lora_task_type": by_value(
        {"causal_lm": needless("that is the only kind")}, refused("a {} model", trainer.LAUNCH_IT)
    ),
}
# The command chooses the trainer, so a file only hints at it: by its keys, and by what it and its output are called.
_TELLING_KEYS = {
    "kto": ("desirable_weight", "undesirable_weight"),
    "simpo": ("simpo_gamma", "cpo_alpha"),
    "dpo": ("loss_weights", "rpo_alpha", "f_divergence_type"),
}
_PREFERENCE_KEYS = ("beta", "sync_ref_model", "precompute_ref_log_probs")
_SFT_KEYS = ("packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field", "max_seq_length")
_BY_LOSS = {"nll": "sft", "chunked_nll": "sft", "kto": "kto", "simpo": "simpo"}
_OTHER_TRAINERS = ("grpo", "ppo", "rloo", "reward", "rm", "prm", "gkd", "cpo", "bco", "xpo", "vlm")
_SHIPPED_LAUNCHES = {
    "single_gpu": "auto",
    "multi_gpu": "ddp",
    **{f"zero{stage}": f"zero{stage}" for stage in (1, 2, 3)},
    **dict.fromkeys(("fsdp1", "fsdp2"), "fsdp_full_shard"),
}


def _replies_only(draft: Draft, key: Key) -> None:
    if key.is_on or key.name == "completion_only_loss":
        draft.set("data.train_on", "replies" if key.is_on else "all", key)
    else:
        key.needless(OFF)


_KEYS: Table = {
    "model_name_or_path": trainer.model,
    "model_revision": to("model.revision"),
    "dtype torch_dtype": trainer.ARITHMETIC,
    "use_flash_attention_2 use_liger use_liger_loss": trainer.KERNELS,
    "router_aux_loss_coef": to("model.balancing_loss"),
    "tokenizer_name_or_path": lacking("the tokenizer comes from the model's own folder"),
    "chat_template_path": trainer.template_file(trainer.OWN_TEMPLATE),
    "chat_template": trainer.INLINE_TEMPLATE,
    "eos_token": trainer.OWN_TOKENS,
    "pad_token padding_value": needless("nothing is padded"),
    "max_seq_length max_length": count_to("data.max_length"),
    "max_prompt_length max_completion_length": lacking("data.max_length limits a prompt and its reply together"),
    "truncation_mode": by_value({"keep_start": needless("that is how it is cut")}, unsupported("the end is cut off")),
    "completion_only_loss assistant_only_loss": _replies_only,
    "test_split_size dataset_mixture.test_split_size": trainer.held_out_share,
    "packing": when_on(PACKING, True),
    "packing_strategy eval_packing padding_free shuffle_dataset": trainer.LOADING,
    "dataset_streaming streaming": trainer.NO_STREAMING,
    "use_peft": switch("method", "lora", "full"),
    "load_in_4bit": lora.four_bits,
    "load_in_8bit": lora.NO_8_BITS,
    "bnb_4bit_quant_type": by_value({"nf4": needless(lora.NF4)}, unsupported(lora.NF4)),
    "use_bnb_nested_quant": lacking(lora.NF4),
    "bnb_4bit_quant_storage": needless(lora.NF4),
    "lora_r": count_to("method.rank"),
    "lora_alpha": lora.alpha,
    "lora_dropout": to("method.dropout"),
    "use_rslora": lora.rank_stabilised,
    "lora_target_modules": lora.targets,
    "lora_target_parameters": lora.target_parameters,
    "lora_modules_to_save": lora.trained_whole,
    "use_dora": lora.NO_VARIANT,
    "beta": to("objective.beta"),
    "simpo_gamma": to("objective.gamma"),
    "cpo_alpha rpo_alpha": to("objective.sft_weight"),
    "desirable_weight undesirable_weight": trainer.KTO_WEIGHT,
    "label_smoothing use_weighting ld_alpha": trainer.ONLY_VARIANTS,
    "f_divergence_type": by_value({"reverse_kl": needless("that is DPO's own")}, refused("the divergence {}")),
    "sync_ref_model": lacking("the reference stays the model that a run starts from"),
    "precompute_ref_log_probs precompute_ref_batch_size": trainer.SCORED_ONCE,
    "disable_dropout": by_value({"true": needless("it always is")}, unsupported("a preference loss has no dropout")),
    "ignore_bias_buffers": needless("Shardwise sets up the ranks itself"),
    "env.*": under("cluster.env"),
    **LAUNCH,
}


def read_trl(draft: Draft, keys: Keys, stated: str | None) -> None:
    """`stated` is the objective, if the user has named it."""
    apply(_KIND, draft, keys)
    objective = stated or _guess_objective(draft, keys)
    draft.set("objective", objective, note="--objective" if stated else "assumed")
    draft.defaults(_DEFAULTS | _DEFAULTS_BY_OBJECTIVE.get(objective, _PREFERENCE))
    _read_loss(draft, keys, objective)
    _read_launch(draft, keys)
    _read_data(draft, keys)
    is_unlimited = "max_length" in keys and keys["max_length"].value is None
    trainer.read_trainer(draft, keys, _KEYS)
    if is_unlimited:
        keys["max_length"].unsupported("there is always a limit. Set data.max_length to the longest example")
        draft.drop("data.overflow", "")
    if (labels := draft.settings.get("data.train_on")) and not labels.keys:
        draft.warn(
            "TRL trains on the prompts of conversations too, hence data.train_on=all. If the rows have a prompt and a "
            "completion, it trains on the completion alone: then set data.train_on=replies."
        )


def _guess_objective(draft: Draft, keys: Keys) -> str:
    output = keys.given("output_dir")
    names = [draft.file.absolute().parent.name, draft.file.stem, Path(output.text).name if output else ""]
    words = re.findall("[a-z]+", " ".join(names).lower())
    if other := next((word for word in words if word in _OTHER_TRAINERS), None):
        raise UserError(
            f"{draft.file}: its name, its folder or its output_dir speaks of {other}, which Shardwise does not do. "
            f"{trainer.LAUNCH_IT}. If the file is for one of those, say so, as with --objective sft."
        )
    loss, compares = keys.given("loss_type"), any(map(keys.given, _PREFERENCE_KEYS))
    guesses = [name for name, telling in _TELLING_KEYS.items() if any(map(keys.given, telling))]
    if "simpo" in guesses and not loss:
        key = next(filter(None, map(keys.given, _TELLING_KEYS["simpo"])))
        raise key.error("is CPOTrainer's, and Shardwise does not do CPO. For SimPO, add loss_type: simpo.")
    if loss:
        guesses.append(_BY_LOSS.get(loss.items[0], "dpo"))
    if not compares and any(map(keys.given, _SFT_KEYS)):
        guesses.append("sft")
    guesses += [word for word in words if word in OBJECTIVES and word != "sft"]
    objective = next(iter(guesses), "dpo" if compares else "sft")
    draft.warn(
        f"A TRL file does not say which trainer it is for, so objective={objective} is a guess from its keys and "
        "names. State it with --objective."
    )
    return objective


def _read_loss(draft: Draft, keys: Keys, objective: str) -> None:
    loss = keys.given("loss_type")
    if objective == "dpo":
        trainer.dpo_losses(draft, loss, keys.given("loss_weights"))
    elif loss and [_BY_LOSS.get(name) for name in loss.items] == [objective]:
        draft.amend("objective", objective, loss)
    elif loss:
        refused(f"the loss {{}} under {objective}")(draft, loss)


def _read_launch(draft: Draft, keys: Keys) -> None:
    key = keys.given("accelerate_config")
    if key and key.value in list(_SHIPPED_LAUNCHES):
        draft.set("strategy", _SHIPPED_LAUNCHES[key.text], key)
        draft.set(PROCESSES, 1 if key.text == "single_gpu" else 8, key)  # as those files have it
    elif key:
        read_accelerate(draft, draft.section(keys, "accelerate_config"))


def _read_data(draft: Draft, keys: Keys) -> None:
    """`dataset_mixture`, `dataset_mixer` and `dataset_splits` are those of the Alignment Handbook's scripts."""
    found = [loaded_source(entry) for entry in keys.entries("datasets")]
    found += [loaded_source(entry, "id", "config") for entry in keys.entries("dataset_mixture.datasets")]
    trained, held_out = list(filter(None, found)), []
    when = keys.given("eval_strategy") or keys.given("evaluation_strategy")
    is_evaluated = bool(when and not when.is_off)
    if (name := keys.given("dataset_name")) and trained:
        name.needless("TRL ignores it beside a list of data sets")
    elif name:
        trained = [_named_source(keys, name, "train")]
        if is_evaluated:
            held_out = [_named_source(keys, name, "test")]
        elif split := keys.given("dataset_test_split"):
            split.needless("eval_strategy asks for no evaluation")
    splits = keys.given("dataset_splits")
    for path, weight in keys.under("dataset_mixer").items():
        for split_name in splits.items if splits else ["train"]:
            source = Source([path], [weight])
            source.split(splits, split_name)
            if "test" not in split_name:
                source.weigh(weight)
            (held_out if "test" in split_name else trained).append(source)
    for source in trained + held_out:
        source.column("text", keys.given("dataset_text_field"))
    set_data(draft, trained, held_out)


def _named_source(keys: Keys, name: Key, split: str) -> Source:
    source = Source([name.text], [name], {"split": split})
    source.option("config", keys.given("dataset_config") or keys.given("dataset_config_name"))
    source.split(keys.given(f"dataset_{split}_split"))
    return source
