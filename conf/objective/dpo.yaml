# Direct preference optimisation, on pairs; see objective.beta, .loss and .sft_weight.
name: dpo
