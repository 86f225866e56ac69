# Supervised fine-tuning: the mean cross-entropy of the replies.
name: sft
