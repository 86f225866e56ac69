"""The keys of transformers' `TrainingArguments`, which TRL and LLaMA-Factory inherit and Axolotl passes on."""

from typing import get_args

from shardwise.config.schema.objective import ObjectiveSettings
from shardwise.config.schema.run import TRACKERS
from shardwise.importers.batch import ACCUMULATION, PER_DEVICE
from shardwise.importers.deepspeed import ONLY_ADAMW, read_deepspeed
from shardwise.importers.draft import Draft
from shardwise.importers.fsdp import fsdp_modes, read_fsdp
from shardwise.importers.keys import OFF, Key, Keys
from shardwise.importers.tables import (
    Rule,
    Table,
    apply,
    by_value,
    choice,
    count_to,
    lacking,
    limit_to,
    needless,
    refused,
    sets,
    switch,
    to,
    unless_off,
    unsupported,
    when_on,
)

# Those of transformers 5.27 that are not ours.
DEFAULTS = {
    PER_DEVICE: 8,
    "train.epochs": 3,
    "train.seed": 42,
    "optim.lr": "5e-5",
    "optim.schedule": "linear",
    "optim.warmup_ratio": 0,
}

LAUNCH_IT = "It trains sft, dpo, orpo, simpo and kto, and `shardwise launch` runs any script of yours"
ONLY_VARIANTS = lacking("DPO has the variants of objective.loss alone")
NO_STREAMING = lacking("all of the data is downloaded and tokenised before the first step")
SCORED_ONCE = needless("the reference is always scored once, before the first step")
_AUTO_PRECISION = needless("compute.precision=auto is the default")
ARITHMETIC = needless("compute.precision decides the arithmetic")
INLINE_TEMPLATE = unsupported("save the template in a file, and name that as model.chat_template")
KERNELS = needless("Shardwise chooses its kernels, and checks them")
LOADING = needless("data is tokenised once, cached, and packed without padding")
LOGGING = needless("every step is logged, and `shardwise report` draws it")
MODEL_CLASS = needless("the model's own files say how it is loaded")
RESUMING = needless("the same command resumes a run")
SECRET = needless("a recipe holds no secret; log in, or export it")
EVALUATING = needless("held-out data is evaluated 4 to 10 times in a run, or as eval.every_steps says")
OWN_TEMPLATE = unsupported("the model's own chat template is used. model.chat_template=FILE names another")
OWN_TOKENS = lacking("the tokenizer's own special tokens are used, and a reply ends as its chat template says")
IMAGES = refused("training on images, sound or video", "If the data is text alone, take the key out")
OTHER_LOSS = refused("a loss other than cross-entropy")
OTHER_TRAINING = refused("{}", LAUNCH_IT)
REWARD_MODEL = refused("a reward model", LAUNCH_IT)
WHOLE_DATA = lacking("all rows are read. A weight below 1 in data.path takes a share of them")
KTO_WEIGHT = by_value({"1": needless("both kinds weigh 1")}, unsupported("give each row a data.columns.weight"))

_SAVING = "a run saves every 15 minutes, when it is stopped, and at its end"
_JINJA = (".jinja", ".jinja2", ".j2")
_DPO_LOSSES = get_args(ObjectiveSettings.model_fields["loss"].annotation)


def model(draft: Draft, key: Key) -> None:
    draft.set("model" if "/" in key.text else "model.name", key.text, key)  # a bare word would be taken for a preset


def template_file(otherwise: Rule) -> Rule:
    """For a key that may name a Jinja file."""
    return lambda draft, key: (to("model.chat_template") if key.text.endswith(_JINJA) else otherwise)(draft, key)


def schedule(draft: Draft, key: Key) -> None:
    """Its row follows those of the warm-up."""
    if key.word == "constant":
        draft.drop("optim.warmup_steps", "transformers' constant schedule has no warm-up")
        draft.set("optim.warmup_ratio", 0, key)
    ours = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine", "warmup_stable_decay": "wsd"}
    name = ours.get(key.word, key.word)
    if name in ("constant", "linear", "cosine", "wsd"):
        draft.set("optim.schedule", name, key)
    else:
        unsupported("there is no {}; optim.schedule is constant, linear, cosine or wsd")(draft, key)
        draft.set("optim.schedule", "cosine", note=f"in place of {key.name}")


optimizer = by_value(
    {
        "adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused paged_adamw_32bit": needless(
            "the optimizer is always AdamW"
        )
    },
    unsupported(ONLY_ADAMW),
)


def _bf16(draft: Draft, key: Key) -> None:
    """Off, it leaves standing the fp16 that an engine's file has asked for."""
    if key.is_on or draft.value("compute.precision") != "fp16":
        draft.set("compute.precision", "bf16" if key.is_on else "fp32", key)
    else:
        key.needless(OFF)


def held_out_share(draft: Draft, key: Key) -> None:
    if key.number >= 1:
        key.unsupported("data.eval_fraction takes a share of the rows, not a count")
    elif key.number:
        draft.set("data.eval_fraction", key.text, key)
    else:
        key.needless(OFF)


def dpo_losses(draft: Draft, losses: Key | None, weights: Key | None) -> None:
    """One variant, and perhaps some cross-entropy beside it."""
    if not losses:
        return
    variants = [name for name in losses.names if name != "sft"]
    if len(variants) != 1 or variants[0] not in _DPO_LOSSES:
        refused("the loss {}", f"Its DPO has one of {', '.join(_DPO_LOSSES)}, alone or with sft")(draft, losses)
        return
    draft.set("objective.loss", variants[0], losses)
    shares = dict.fromkeys(losses.names, 1.0)
    if weights:
        given = [Key(weights.file, weights.name, item).number for item in weights.names]
        if len(given) != len(shares):
            raise weights.error(f"must have one number for each of {losses.name}.")
        shares = dict(zip(shares, given, strict=True))
        if shares[variants[0]] != 1:
            weights.unsupported(f"the weight of {variants[0]} is always 1")
        elif "sft" not in shares:
            weights.needless("a lone loss weighs 1")
    if "sft" in shares:
        draft.set("objective.sft_weight", shares["sft"], *filter(None, [losses, weights]))


def _warmup(draft: Draft, key: Key) -> None:
    if 0 < key.number < 1:
        draft.set("optim.warmup_ratio", key.text, key)
    elif key.number:
        draft.set("optim.warmup_steps", key.count, key)
    elif (ratio := draft.settings.get("optim.warmup_ratio")) and ratio.keys:
        key.needless(OFF)
    else:
        draft.set("optim.warmup_ratio", 0, key)


def _beta(index: int) -> Rule:
    def rule(draft: Draft, key: Key) -> None:
        betas = list(draft.value("optim.betas", ["0.9", "0.999"]))
        betas[index : index + 1] = [key.text]
        draft.amend("optim.betas", betas, key)

    return rule


def _least_rate(draft: Draft, key: Key) -> None:
    try:
        draft.set("optim.min_lr_ratio", round(key.number / float(draft.value("optim.lr")), 9), key)
    except (TypeError, ValueError, ZeroDivisionError):
        key.unsupported("optim.min_lr_ratio is a share of the peak rate, which is not known")


def _every(setting: str) -> Rule:
    share = unsupported(f"{setting} takes a number of steps, not a share of the run")
    return lambda draft, key: (share if 0 < key.number < 1 else limit_to(setting))(draft, key)


def _strategy(setting: str, rule: Rule) -> Rule:
    """For a `save_strategy` or the like, which says whether the number of steps is heeded."""

    def by_other_means(draft: Draft, key: Key) -> None:
        draft.drop(setting, f"{key.name} does not go by steps")
        rule(draft, key)

    return by_value({"steps": needless(f"{setting} says so by itself")}, by_other_means)


@unless_off
def _trackers(draft: Draft, key: Key) -> None:
    if known := [name for name in key.names if name in TRACKERS]:
        draft.extend("monitor.trackers", known, key)
    if others := [name for name in key.names if name not in (*TRACKERS, "none")]:
        key.unsupported(f"the trackers are {', '.join(TRACKERS)}, not {', '.join(others)}")
    elif not known:
        key.needless(OFF)


_BEST = {"loss": "eval_loss", "rewards/accuracies": "reward_accuracy", "rewards/margins": "reward_margin"}

_KEYS: Table = {
    "output_dir": to("run.dir"),
    "trust_remote_code": when_on("model.trust_remote_code", "true"),
    "per_device_train_batch_size": count_to(PER_DEVICE),
    "gradient_accumulation_steps": count_to(ACCUMULATION),
    "num_train_epochs": to("train.epochs"),
    "max_steps": limit_to("train.steps"),
    "seed": to("train.seed"),
    "data_seed": unsupported("train.seed seeds the data's order too"),
    "train_sampling_strategy": choice(
        "train.shuffle", {"random": "true", "sequential": "false"}, needless("no padding is computed in any order")
    ),
    "learning_rate": to("optim.lr"),
    "weight_decay": to("optim.weight_decay"),
    "adam_beta1": _beta(0),
    "adam_beta2": _beta(1),
    "adam_epsilon": to("optim.eps"),
    "max_grad_norm": to("optim.max_grad_norm"),
    "warmup_ratio": to("optim.warmup_ratio"),
    "warmup_steps": _warmup,
    "lr_scheduler_type": schedule,
    "lr_scheduler_kwargs.min_lr_rate lr_scheduler_kwargs.min_lr_ratio": to("optim.min_lr_ratio"),
    "lr_scheduler_kwargs.min_lr": _least_rate,
    "lr_scheduler_kwargs lr_scheduler_kwargs.*": unsupported("see optim.min_lr_ratio and optim.decay_ratio"),
    "optim": optimizer,
    "optim_args optim_args.* optim_target_modules": lacking("the optimizer is always torch's AdamW"),
    "label_smoothing_factor": lacking("labels are not smoothed"),
    "neftune_noise_alpha": lacking("no noise is added to the embeddings"),
    "bf16": by_value({"auto": _AUTO_PRECISION}, _bf16),
    "fp16": by_value({"auto": _AUTO_PRECISION}, when_on("compute.precision", "fp16")),
    "fp8 fp8_*": lacking("there is no fp8"),
    "bf16_full_eval fp16_full_eval tf32": ARITHMETIC,
    "torch_compile": by_value(
        {"auto": needless("compute.compile=auto is the default")}, switch("compute.compile", "true", "false")
    ),
    "torch_compile_backend torch_compile_mode": needless("compute.compile decides how each layer is compiled"),
    "use_cpu no_cuda": when_on("hardware", "cpu"),
    "save_steps": _every("checkpoint.every_steps"),
    "save_strategy": _strategy(
        "checkpoint.every_steps", by_value({"epoch": sets("checkpoint.export_every_epochs", 1)}, needless(_SAVING))
    ),
    "save_total_limit": limit_to("checkpoint.keep"),
    "save_only_model save_on_each_node save_safetensors enable_jit_checkpoint": needless(_SAVING),
    "eval_steps": _every("eval.every_steps"),
    "eval_strategy evaluation_strategy": _strategy("eval.every_steps", EVALUATING),
    "do_eval eval_on_start eval_delay per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches "
    "eval_use_gather_object prediction_loss_only batch_eval_metrics": EVALUATING,
    "metric_for_best_model": choice(
        "eval.select",
        {f"{prefix}{theirs}": ours for theirs, ours in _BEST.items() for prefix in ("", "eval_")},
        unsupported("there is no metric {}; see eval.metric"),
    ),
    "load_best_model_at_end greater_is_better": needless("with held-out data, the best step is kept in best/"),
    "report_to": _trackers,
    "run_name": needless("a run is named after its folder"),
    "logging_steps logging_strategy logging_first_step logging_dir logging_nan_inf_filter log_level log_level_replica "
    "log_on_each_node disable_tqdm include_num_input_tokens_seen include_tokens_per_second "
    "skip_memory_metrics": LOGGING,
    "resume_from_checkpoint": lacking("another tool's checkpoint cannot be resumed. model=FOLDER starts from it"),
    "overwrite_output_dir ignore_data_skip restore_callback_states_from_checkpoint": RESUMING,
    "do_train": needless("`shardwise train` trains"),
    "push_to_hub hub_model_id": lacking("nothing is uploaded. `hf upload` takes the run's model/ folder"),
    "hub_strategy hub_private_repo hub_always_push hub_revision": needless("nothing is uploaded"),
    "hub_token": SECRET,
    "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
    "remove_unused_columns group_by_length length_column_name dataset_num_proc preprocessing_num_workers "
    "pad_to_multiple_of": LOADING,
    "dataloader_drop_last": lacking("no example is left out to fill a step"),
    "auto_find_batch_size torch_empty_cache_steps": needless("the planner sizes the micro-batches"),
    "average_tokens_across_devices": needless("the loss is always the mean over a whole step"),
    "attn_implementation use_liger_kernel liger_kernel_config liger_kernel_config.* use_cache": KERNELS,
    "gradient_checkpointing_kwargs gradient_checkpointing_kwargs.use_reentrant activation_checkpointing_kwargs "
    "activation_checkpointing_kwargs.use_reentrant": needless("there is one kind of gradient checkpointing"),
    "activation_offloading": unless_off(needless("compute.offload_activations=auto does that where it is needed")),
    "ddp_timeout ddp_backend ddp_find_unused_parameters ddp_broadcast_buffers ddp_bucket_cap_mb ddp_static_graph "
    "local_rank": needless("Shardwise sets up the ranks itself"),
    "fsdp_transformer_layer_cls_to_wrap fsdp_min_num_params": needless("each layer of the model is always one unit"),
    "full_determinism debug do_predict": lacking("Shardwise has no such mode"),
}

_BEFORE_THE_ENGINES: Table = {
    "gradient_checkpointing activation_checkpointing": by_value(
        {"offload offload_disk unsloth": sets("compute.gradient_checkpointing", "full")},
        switch("compute.gradient_checkpointing", "full", "none"),
    ),
    "fsdp": fsdp_modes,
}


def read_trainer(draft: Draft, keys: Keys, own: Table) -> None:
    """A DeepSpeed JSON comes first, so that the file that names it wins, except for its schedule."""
    apply(_BEFORE_THE_ENGINES, draft, keys)
    read_fsdp(draft, draft.section(keys, "fsdp_config"))
    zero = draft.section(keys, "deepspeed")
    read_deepspeed(draft, zero)
    if (kind := zero.get("scheduler.type")) and kind.fate == "translated":
        apply({"lr_scheduler_type lr_scheduler": needless("DeepSpeed's scheduler wins over it")}, draft, keys)
    apply(_KEYS, draft, keys)
    apply(own, draft, keys)
