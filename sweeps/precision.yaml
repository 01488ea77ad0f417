# BF16 against FP8, each with its own recipe.
overrides:
  - model=llama3_8b,llama3_70b
  - precision=bf16,fp8
