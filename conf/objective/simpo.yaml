# Simple preference optimisation, on pairs, with no reference; see objective.beta and .gamma.
name: simpo
