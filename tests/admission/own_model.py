"""A model that comes with its own code: a Llama that gives attention a further argument, or plans a further style."""

from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"
    base_model_tp_plan = LlamaConfig.base_model_tp_plan | {"layers.*.mlp.up_proj": "diagonal"}
    temper: float | None = None


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids=None, **options):
        return super().forward(input_ids=input_ids, temper=self.config.temper, **options)
