"""One model-written config for each tool."""

import json

import yaml

from shardwise.config import compose
from shardwise.importers.render import recipe_text
from shardwise.importers.translate import translate

AXOLOTL = {
    "base_model": "acme/small",
    "datasets": [{"path": "acme/chats", "type": "chat_template", "field_messages": "dialogue", "split": "train[:25%]"}],
    "val_set_size": 0.05,
    "adapter": "lora",
    "load_in_4bit": True,
    "lora_r": 8,
    "lora_alpha": 24,
    "lora_target_linear": True,
    "lora_modules_to_save": ["lm_head"],
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "learning_rate": 0.0003,
    "optimizer": "adamw_bnb_8bit",
    "warmup_steps": 7,
    "flash_attention": True,
    "wandb_project": None,
    "fsdp_config": {"fsdp_sharding_strategy": "SHARD_GRAD_OP", "fsdp_use_orig_params": False},
}
LLAMA_FACTORY = {
    "model_name_or_path": "acme/small",
    "stage": "sft",
    "dataset": "tickets",
    "template": "llama3",
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 4,
}
DATASET_INFO = {
    "tickets": {"file_name": "tickets.jsonl", "columns": {"prompt": "subject", "query": "body", "response": "reply"}},
    "photos": {"file_name": "photos.json", "columns": {"images": "images"}},
    "faq": {"hf_hub_url": "acme/faq", "subset": "en", "split": "dev"},
}
TRL = {"model_name_or_path": "acme/small", "dataset_name": "acme/chats"}
ACCELERATE = {
    "compute_environment": "LOCAL_MACHINE",
    "distributed_type": "DEEPSPEED",
    "deepspeed_config": {"zero_stage": 2, "offload_optimizer_device": "cpu", "offload_param_device": "none"},
    "mixed_precision": "bf16",
    "num_machines": 2,
    "num_processes": 8,
}
DEEPSPEED = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": 0.5,
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 2e8,
        "stage3_prefetch_bucket_size": "auto",
        "zero_quantized_weights": True,
        "offload_optimizer": {"device": "nvme", "nvme_path": "/swap"},
        "offload_param": {"device": "nvme", "nvme_path": "/swap"},
    },
    "aio": {"queue_depth": 16},
}
SAMPLES = {"axolotl": AXOLOTL, "factory": LLAMA_FACTORY, "trl": TRL, "accelerate": ACCELERATE, "deepspeed": DEEPSPEED}


def save(folder, tree, name="theirs.yaml"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(tree, indent="\t") if name.endswith(".json") else yaml.safe_dump(tree, sort_keys=False))
    return path


class Imported:
    """A config's draft, and what `compose` makes of its recipe."""

    def __init__(self, folder, tree, name="theirs.yaml", **stated):
        self.draft = translate(save(folder, tree, name), **stated)
        self.text = recipe_text(self.draft)
        (folder / "ours.yaml").write_text(self.text)
        self.config = compose(str(folder / "ours.yaml"))
        self.fates = {key.name: key.fate for key in self.draft.keys}
        self.warnings = " ".join(self.draft.warnings)

    def __getitem__(self, key):
        return self.config.settings()[key]

    def has(self, expected):
        assert {key: self[key] for key in expected} == expected
