# Odds-ratio preference optimisation: SFT and preference in one stage, on pairs, with no reference.
name: orpo
