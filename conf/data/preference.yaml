# Prompts with a chosen and a rejected answer, trained on by DPO.
kind: preference
