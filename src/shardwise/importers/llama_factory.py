"""A LLaMA-Factory YAML, with its dataset_info.json. The names and defaults are those of LLaMA-Factory 0.9.5."""

from shardwise.files import typed_path
from shardwise.importers import lora, trainer
from shardwise.importers.batch import PACKING, PROCESSES
from shardwise.importers.draft import Draft
from shardwise.importers.keys import Key, Keys, read_keys
from shardwise.importers.sources import DETECTED, Source, set_data, usual_tag
from shardwise.importers.tables import (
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

SIGNS = ("stage", "finetuning_type", "cutoff_len", "template", "dataset", "dataset_dir", "lora_rank", "lora_target")

_DEFAULTS = trainer.DEFAULTS | {
    "method": "lora",
    "method.rank": 8,
    "method.targets": ["all"],
    "data.overflow": "truncate",
}
_INFO = "dataset_info.json"


def _pretraining(draft: Draft, key: Key) -> None:
    key.needless("every token of raw text is trained")
    draft.defaults({PACKING: True})


def _without_reference(draft: Draft, key: Key) -> None:
    draft.amend("objective", key.word, key)
    if key.word == "orpo":
        draft.warn("ORPO's cross-entropy covers the prompt here, as in TRL. In LLaMA-Factory it is the reply's alone.")


def _preference_loss(draft: Draft, key: Key) -> None:
    if draft.value("objective") != "dpo":
        key.needless("it is for stage: dpo")
    elif key.word in ("orpo", "simpo"):
        _without_reference(draft, key)
    else:
        trainer.dpo_losses(draft, key, None)


_KIND: Table = {
    "stage": by_value(
        {name: sets("objective", name) for name in ("sft", "dpo", "kto")}
        | {"pt": _pretraining, "rm": trainer.REWARD_MODEL},
        trainer.OTHER_TRAINING,
    ),
    "pref_loss": _preference_loss,
    "finetuning_type": choice("method", {"full": "full", "lora": "lora"}, refused("{} tuning", "Use full or lora")),
    "export_dir infer_backend": refused("serving or merging a model", "See `shardwise export` and `shardwise chat`"),
    "image_max_pixels image_min_pixels video_max_pixels video_min_pixels video_fps media_dir": trainer.IMAGES,
    "use_dft_loss use_asft_loss use_eaft_loss pref_bco_weight": trainer.OTHER_LOSS,
    "train_from_scratch": refused("training from random weights"),
    "mixture_of_depths use_llama_pro": refused("a change to the model's layers"),
}


def _adapter(draft: Draft, key: Key) -> None:
    if len(key.names) == 1:
        draft.set("model.adapter", key.names[0], key)
    else:
        key.unsupported("a run starts from one adapter. Merge the others into the model first")


def _new_tokens(draft: Draft, key: Key) -> None:
    draft.extend("model.new_tokens", key.names, key)


_KEYS: Table = {
    "model_name_or_path": trainer.model,
    "model_revision": to("model.revision"),
    "adapter_name_or_path": _adapter,
    "create_new_adapter": lacking("the adapter that a run starts from is trained on"),
    "add_tokens add_special_tokens new_special_tokens": _new_tokens,
    "resize_vocab": needless("the tables grow for model.new_tokens"),
    "rope_scaling": lacking("set model.config.rope_scaling.rope_type and .factor"),
    "moe_aux_loss_coef": to("model.balancing_loss"),
    "use_fast_tokenizer low_cpu_mem_usage": trainer.MODEL_CLASS,
    "cache_dir": lacking("export HF_HOME to move the downloads"),
    "template tool_format": trainer.OWN_TEMPLATE,
    "default_system": to("data.system"),
    "enable_thinking": switch("data.template_args.enable_thinking", "true", "false"),
    "cutoff_len": count_to("data.max_length"),
    "train_on_prompt": when_on("data.train_on", "all"),
    "mask_history": when_on("data.train_on", "last_reply"),
    "val_size": trainer.held_out_share,
    "max_samples": trainer.WHOLE_DATA,
    "mix_strategy": by_value({"concat": needless("that is the default")}, unsupported("give data.path weights")),
    "interleave_probs": lacking("give data.path weights"),
    "streaming buffer_size": trainer.NO_STREAMING,
    "packing neat_packing": when_on(PACKING, True),
    "disable_shuffling": switch("train.shuffle", "false", "true"),
    "overwrite_cache preprocessing_batch_size tokenized_path ignore_pad_token_for_loss": trainer.LOADING,
    "eval_on_each_dataset": needless("each held-out set is always scored by itself too"),
    "predict_with_generate compute_accuracy": lacking("see eval.generate and eval.metric"),
    "early_stopping_steps": limit_to("eval.patience"),
    "lora_rank": count_to("method.rank"),
    "lora_alpha": lora.alpha,
    "lora_dropout": to("method.dropout"),
    "use_rslora": lora.rank_stabilised,
    "lora_target": lora.targets,
    "additional_target": lora.trained_whole,
    "use_dora pissa_init pissa_iter pissa_convert loraplus_lr_ratio": lora.NO_VARIANT,
    "quantization_bit": by_value({"4": lora.four_bits}, lora.NO_8_BITS),
    "quantization_method quantization_type": by_value(
        {"bnb bitsandbytes nf4": needless(lora.NF4)}, unsupported(lora.NF4)
    ),
    "double_quantization": lacking(lora.NF4),
    "pref_beta": to("objective.beta"),
    "pref_ftx": unless_off(to("objective.sft_weight")),
    "simpo_gamma": to("objective.gamma"),
    "kto_chosen_weight kto_rejected_weight": trainer.KTO_WEIGHT,
    "dpo_label_smoothing ld_alpha": trainer.ONLY_VARIANTS,
    "ref_model ref_model_adapters ref_model_quantization_bit": lacking(
        "the reference is the model that a run starts from"
    ),
    "use_galore galore_* use_apollo apollo_* use_badam badam_* use_adam_mini use_muon": lacking(
        "the optimizer is always torch's AdamW"
    ),
    "pure_bf16": when_on("compute.precision", "pure_bf16"),
    "upcast_layernorm upcast_lmhead_output": trainer.ARITHMETIC,
    "disable_gradient_checkpointing": switch("compute.gradient_checkpointing", "none", "full"),
    "flash_attn enable_liger_kernel use_unsloth use_unsloth_gc use_reentrant_gc use_v1_kernels": trainer.KERNELS,
    "freeze_vision_tower freeze_multi_modal_projector": needless("only a model's text part is trained"),
    "ray_num_workers": count_to(PROCESSES),
    "plot_loss include_effective_tokens_per_second print_param_status": trainer.LOGGING,
    "hf_hub_token ms_hub_token om_hub_token": trainer.SECRET,
    "use_swanlab swanlab_*": lacking("there is no SwanLab; see monitor.trackers"),
}

_ENTRY: Table = {
    "columns.images columns.videos columns.audios": trainer.IMAGES,
    "formatting ranking": needless(DETECTED),
    "ms_hub_url om_hub_url": needless("data sets come from the Hugging Face Hub"),
    "file_sha1": needless("a run records its data's fingerprint itself"),
    "num_samples folder": trainer.WHOLE_DATA,
}
_TAGS = {
    **{f"tags.{part}_tag": part for part in ("role", "content", "user", "assistant", "system", "function")},
    "tags.observation_tag": "tool",
    "columns.tools": "tools",
    "columns.history": "history",
}


def read_llama_factory(draft: Draft, keys: Keys) -> None:
    if (predicts := keys.given("do_predict")) and not keys.given("do_train"):
        refused("predictions without training", "See `shardwise evaluate`")(draft, predicts)
    draft.defaults(_DEFAULTS)
    apply(_KIND, draft, keys)
    if (packs := keys.given("packing")) and packs.is_off:
        draft.drop(PACKING, "")
    set_data(draft, *_sources(draft, keys))
    trainer.read_trainer(draft, keys, _KEYS)
    if (stage := keys.given("stage")) and stage.word == "pt":
        draft.drop("data.overflow", "")  # raw text is cut into pieces
    else:
        draft.warn("A long example is truncated at its end here. LLaMA-Factory shortens both prompt and reply.")


def _sources(draft: Draft, keys: Keys) -> list[list[Source]]:
    """Those to train on, and those held out."""
    lists, folder = [keys.given("dataset"), keys.given("eval_dataset")], keys.given("dataset_dir")
    if not (first := next(filter(None, lists), None)):
        return [[], []]
    if folder and folder.text == "ONLINE":
        return [[Source([name], [key, folder]) for name in key.names] if key else [] for key in lists]
    if not (path := first.find(f"{folder.text if folder else 'data'}/{_INFO}")):
        for key in filter(None, [*lists, folder]):
            key.unsupported(f"{_INFO}, which says what the names mean, was not found")
        return [[], []]
    if folder:
        folder.needless(f"its {_INFO} is imported too")
    info, is_text = read_keys(path), bool((stage := keys.given("stage")) and stage.word == "pt")
    entries = {name: info.under(name) for key in filter(None, lists) for name in key.names}
    draft.keys += [key for entry in entries.values() for key in entry.values()]
    found = [[_source(draft, key, name, entries[name], is_text) for name in key.names] if key else [] for key in lists]
    return [list(filter(None, sources)) for sources in found]


def _source(draft: Draft, named: Key, name: str, entry: Keys, is_text: bool) -> Source | None:
    apply(_ENTRY, draft, entry)
    if key := entry.given("hf_hub_url"):
        source = Source([key.text], [named, key])
    elif key := entry.given("file_name"):
        source = Source([str(typed_path(key.file.parent / key.text))], [named, key])
    else:
        named.unsupported(f"{_INFO} gives {name} no file_name or hf_hub_url, so it is left out")
        return None
    source.option("config", entry.given("subset"))
    source.split(entry.given("split"))
    columns = entry.under("columns")
    source.column("text" if is_text else "prompt", columns.given("prompt"), columns.given("query"))
    if is_text and not columns:
        source.columns["text"] = "instruction", [named]
    source.column("label", columns.given("kto_tag"))
    for part in ("response", "messages", "system", "chosen", "rejected"):
        source.column(part, columns.given(part))
    for tag, part in _TAGS.items():
        usual_tag(part, entry.given(tag))
    return source
