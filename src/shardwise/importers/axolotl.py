"""An Axolotl YAML. The names and defaults are those of Axolotl 0.21."""

from shardwise.importers import lora, trainer
from shardwise.importers.accelerate import degrees
from shardwise.importers.batch import ACCUMULATION, PACKING, PER_DEVICE
from shardwise.importers.draft import Draft
from shardwise.importers.keys import Key, Keys
from shardwise.importers.sources import DETECTED, Source, loaded_source, set_data, usual_tag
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
    under,
    unless_off,
    unsupported,
    when_on,
)

SIGNS = ("base_model",)

_DEFAULTS = {PER_DEVICE: 1, "train.seed": 42, "data.max_length": 512, "data.overflow": "drop"}

# By their package under `axolotl.integrations`.
_KERNEL_PLUGINS = ("liger", "cut_cross_entropy", "kernels")
_OTHER_TRAINING = ("kd", "diffusion", "diffusion_decision", "nemo_gym", "spectrum", "llm_compressor", "mixlora", "mora")


def _plugins(draft: Draft, key: Key) -> None:
    packages = [name.removeprefix("axolotl.integrations.").partition(".")[0] for name in key.names]
    if other := next((name for name in packages if name in _OTHER_TRAINING), None):
        refused(f"the training of the plugin {other}")(draft, key)
    elif others := [name for name in packages if name not in _KERNEL_PLUGINS]:
        key.unsupported(f"there are no plugins, so whatever {', '.join(others)} did is not done")
    else:
        trainer.KERNELS(draft, key)


def _ipo(draft: Draft, key: Key) -> None:
    draft.set("objective", "dpo", key)
    draft.set("objective.loss", "ipo", key)


def _simpo(draft: Draft, key: Key) -> None:
    draft.set("objective", "simpo", key)
    draft.defaults({"objective.sft_weight": 1})  # TRL's cpo_alpha


_KIND: Table = {
    "rl": unless_off(
        by_value(
            {name: sets("objective", name) for name in ("dpo", "orpo", "kto")} | {"ipo": _ipo, "simpo": _simpo},
            trainer.OTHER_TRAINING,
        )
    ),
    "reward_model process_reward_model": trainer.REWARD_MODEL,
    "num_labels": refused("a classifier", trainer.LAUNCH_IT),
    "processor_type image_size": trainer.IMAGES,
    "plugins": _plugins,
    "kd_trainer": refused("distillation", trainer.LAUNCH_IT),
    "diffusion.* diffusion_lm diffusion_lm.*": refused("a diffusion model"),
    "qat qat.*": refused("quantisation-aware training"),
    "use_dft use_eaft": trainer.OTHER_LOSS,
    "reinit_weights": refused("training from random weights"),
    "unfrozen_parameters lisa_n_layers": refused("training only some of the weights"),
    "trainer_cls": refused("a trainer of your own"),
    "adapter": unless_off(choice("method", {"lora": "lora", "qlora": "qlora"}, refused("adapters of the kind {}"))),
}


def _batch_size(draft: Draft, key: Key) -> None:
    """It counts one device's examples in a step."""
    draft.amend(PER_DEVICE, key.count, key)
    draft.drop(ACCUMULATION, f"{key.name} includes it")


def _saves(draft: Draft, key: Key) -> None:
    draft.set("checkpoint.export_every_epochs", 1 / key.count, key)


def _tracker(name: str) -> Rule:
    return unless_off(lambda draft, key: draft.extend("monitor.trackers", [name], key))


def _project(name: str) -> Rule:
    def rule(draft: Draft, key: Key) -> None:
        draft.extend("monitor.trackers", [name], key)
        draft.set("monitor.project", key.text, key)

    return rule


_chat_template = by_value(
    {"tokenizer_default": needless("that is the default"), "jinja": needless("see chat_template_jinja")},
    trainer.OWN_TEMPLATE,
)

_KEYS: Table = {
    "base_model": trainer.model,
    "revision_of_model model_revision": to("model.revision"),
    "model_type type_of_model tokenizer_type tokenizer_use_fast tokenizer_legacy tokenizer_use_mistral_common "
    "is_llama_derived_model is_mistral_derived_model is_falcon_derived_model is_qwen_derived_model "
    "model_quantization_config model_quantization_config_kwargs.dequantize": trainer.MODEL_CLASS,
    "base_model_config tokenizer_config": lacking("the config and the tokenizer come from the model's own folder"),
    "model_config.output_router_logits": lacking("model.balancing_loss turns on a mixture's balancing loss"),
    "model_config.* overrides_of_model_config.*": under("model.config"),
    "tokens": lambda draft, key: draft.set("model.new_tokens", key.items, key),
    "special_tokens.pad_token": needless("nothing is padded"),
    "special_tokens special_tokens.* eot_tokens added_tokens_overrides.*": trainer.OWN_TOKENS,
    "resize_token_embeddings_to_32x": lacking("the tables grow only for model.new_tokens"),
    "chat_template": _chat_template,
    "chat_template_jinja": trainer.template_file(trainer.INLINE_TEMPLATE),
    "chat_template_kwargs.*": under("data.template_args"),
    "default_system_message": to("data.system"),
    "sequence_len": count_to("data.max_length"),
    "excess_length_strategy": choice(
        "data.overflow", {"drop": "drop", "truncate": "truncate", "raise": "error"}, unsupported("see data.overflow")
    ),
    "train_on_inputs": switch("data.train_on", "all", "replies"),
    "val_set_size": trainer.held_out_share,
    "sample_packing": when_on(PACKING, True),
    "curriculum_sampling": when_on("train.shuffle", "false"),
    "shuffle_merged_datasets sample_packing_sequentially": needless("train.shuffle alone decides the order"),
    "dataset_exact_deduplication": lacking("duplicates are counted, and kept"),
    "eval_sample_packing pad_to_sequence_len batch_flattening sample_packing_group_size sample_packing_bin_size "
    "multipack_real_batches max_packed_sequence_len dataset_prepared_path dataset_processes dataset_keep_in_memory "
    "skip_prepare_dataset pretrain_multipack_attn": trainer.LOADING,
    "streaming streaming_multipack_buffer_size pretrain_multipack_buffer_size": trainer.NO_STREAMING,
    "load_in_4bit": lora.four_bits,
    "load_in_8bit gptq gptq_*": lora.NO_8_BITS,
    "bnb_config_kwargs bnb_config_kwargs.* quantize_moe_experts": lacking(f"{lora.NF4}, and decides what is quantised"),
    "lora_model_dir": to("model.adapter"),
    "lora_r": count_to("method.rank"),
    "lora_alpha": lora.alpha,
    "lora_dropout": to("method.dropout"),
    "peft_use_rslora": lora.rank_stabilised,
    "lora_target_modules": lora.targets,
    "lora_target_linear": unless_off(lambda draft, key: draft.extend("method.targets", ["all"], key)),
    "lora_target_parameters": lora.target_parameters,
    "lora_modules_to_save": lora.trained_whole,
    "peft_use_dora peft_layers_to_transform peft_init_lora_weights lora_fan_in_fan_out loraplus_lr_ratio relora "
    "relora_* peft peft.*": lora.NO_VARIANT,
    "rl_beta dpo_beta orpo_alpha trl.beta": to("objective.beta"),
    "simpo_gamma": to("objective.gamma"),
    "cpo_alpha rpo_alpha": to("objective.sft_weight"),
    "kto_desirable_weight kto_undesirable_weight": trainer.KTO_WEIGHT,
    "dpo_use_weighting dpo_label_smoothing dpo_ld_alpha": trainer.ONLY_VARIANTS,
    "precompute_ref_log_probs": trainer.SCORED_ONCE,
    "micro_batch_size": count_to(PER_DEVICE),
    "batch_size": _batch_size,
    "num_epochs": to("train.epochs"),
    "lr_scheduler": trainer.schedule,
    "cosine_min_lr_ratio": to("optim.min_lr_ratio"),
    "cosine_constant_lr_ratio lr_quadratic_warmup embedding_lr embedding_lr_scale lr_groups.*": lacking(
        "all weights share one rate, which follows optim.schedule"
    ),
    "optimizer": trainer.optimizer,
    "bfloat16": when_on("compute.precision", "bf16"),
    "float32": when_on("compute.precision", "fp32"),
    "float16": when_on("compute.precision", "fp16"),
    **degrees(
        "dp_shard_size",
        "dp_replicate_size",
        "tensor_parallel_size",
        "context_parallel_size sequence_parallel_degree context_parallel.size",
    ),
    "expert_parallel_size": lacking("experts are sharded like any other weights"),
    "fsdp_version": needless("this is always FSDP2"),
    "saves_per_epoch": unless_off(_saves),
    "evals_per_epoch eval_batch_size eval_table_size eval_max_new_tokens": trainer.EVALUATING,
    "early_stopping_patience": limit_to("eval.patience"),
    "auto_resume_from_checkpoints": trainer.RESUMING,
    "loss_watchdog_threshold loss_watchdog_patience": lacking(
        "a run stops for a loss that is not finite, not a high one"
    ),
    "use_tensorboard": _tracker("tensorboard"),
    "use_mlflow": _tracker("mlflow"),
    "use_wandb": _tracker("wandb"),
    "mlflow_experiment_name": _project("mlflow"),
    "wandb_project": _project("wandb"),
    "wandb_name": needless("a run is named after its folder"),
    "wandb_entity wandb_mode wandb_watch wandb_log_model wandb_run_id mlflow_tracking_uri": lacking(
        "the trackers take this from their own environment variables"
    ),
    "use_swanlab swanlab_* trackio_*": lacking("see monitor.trackers for the trackers that there are"),
    "hf_use_auth_token": trainer.SECRET,
    "push_dataset_to_hub": lacking("nothing is uploaded"),
    "flash_attention sdp_attention xformers_attention flex_attention eager_attention sage_attention s2_attention "
    "flash_optimum flash_attn_cross_entropy flash_attn_rms_norm flash_attn_fuse_qkv flash_attn_fuse_mlp "
    "flex_attn_compile_kwargs.dynamic flex_attn_compile_kwargs.mode gemma4_hybrid_attn_impl fused_attn_kernel "
    "liger_rope liger_rms_norm liger_rms_norm_gated liger_layer_norm liger_glu_activation liger_swiglu "
    "liger_cross_entropy liger_fused_linear_cross_entropy cut_cross_entropy chunked_cross_entropy lora_mlp_kernel "
    "lora_qkv_kernel lora_o_kernel lora_embedding_kernel use_kernels use_scattermoe use_sonicmoe "
    "experts_implementation llama4_linearized_experts": trainer.KERNELS,
    "device_map max_memory gpu_memory_limit low_cpu_mem_usage lora_on_cpu qlora_sharded_model_loading "
    "experimental_skip_move_to_device torchdistx_path": needless("each rank always loads only its shard"),
    "strict": needless("it is for Axolotl's own reading of the file"),
}

_ENTRY: Table = {
    "type": by_value(
        {"chat_template chat_template.default sharegpt completion pretrain": needless(DETECTED)},
        unsupported("the {} prompt format is not applied. The rows go through the model's chat template"),
    ),
    "chat_template": _chat_template,
    "chat_template_jinja": trainer.template_file(trainer.INLINE_TEMPLATE),
    "ds_type": needless("a file's format is detected"),
    "shards shards_idx skip": trainer.WHOLE_DATA,
    "train_on_eos train_on_eot": by_value(
        {"turn": needless("each reply's end token is trained")}, unsupported("each reply's end token is trained")
    ),
    "roles_to_train": lambda draft, key: (
        key.needless("replies are trained by default")
        if set(key.items) <= {"assistant", "gpt"}
        else key.unsupported("data.train_on is replies, last_reply or all")
    ),
    "template_thinking_key": needless("the template's place for reasoning is detected"),
    "drop_system_message": lacking("system prompts are kept"),
    "type.format type.no_input_format type.system_format type.system_prompt type.prompt_format type.chosen_format "
    "type.rejected_format type.completion_format": unsupported("rows go through the model's chat template"),
}
_COLUMNS = {
    "messages": ["field_messages"],
    "prompt": ["type.field_instruction", "type.field_input", "type.field_prompt"],
    "response": ["type.field_output", "type.field_completion"],
    "system": ["type.field_system"],
    "chosen": ["field_chosen", "type.field_chosen"],
    "rejected": ["field_rejected", "type.field_rejected"],
    "label": ["type.field_label"],
    "text": ["field", "text_column"],
}
_TAGS = {
    **{part: [f"message_field_{part}", f"message_property_mappings.{part}"] for part in ("role", "content")},
    **{part: [f"roles.{part}"] for part in ("user", "assistant", "system", "tool")},
    "tools": ["field_tools"],
    "thinking": ["field_thinking"],
}


def read_axolotl(draft: Draft, keys: Keys) -> None:
    apply(_KIND, draft, keys)
    draft.defaults(_DEFAULTS)
    trained = _sources(draft, keys, "datasets") + _sources(draft, keys, "pretraining_dataset")
    set_data(draft, trained, _sources(draft, keys, "test_datasets"))
    if keys.entries("pretraining_dataset"):
        draft.warn("Axolotl streams a pretraining_dataset. Here all of it is downloaded and tokenised first.")
    trainer.read_trainer(draft, keys, _KEYS)
    trainer.dpo_losses(draft, keys.given("dpo_loss_type"), keys.given("dpo_loss_weights"))
    if not {"optim.warmup_steps", "optim.warmup_ratio"} & draft.settings.keys():
        draft.warn("Axolotl warms up for 3% of the steps, but at most 100. Here the 3% has no such limit.")


def _sources(draft: Draft, keys: Keys, section: str) -> list[Source]:
    sources = []
    for entry in keys.entries(section):
        if source := loaded_source(entry):
            sources.append(source)
            for part, names in _COLUMNS.items():
                source.column(part, *map(entry.given, names))
            if "type.field_input" in entry and "prompt" in source.columns and "type.field_instruction" not in entry:
                name, given = source.columns["prompt"]
                source.columns["prompt"] = f"instruction,{name}", given
            for part, names in _TAGS.items():
                for name in names:
                    usual_tag(part, entry.given(name))
            apply(_ENTRY, draft, entry)
    return sources
