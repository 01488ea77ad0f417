# The ten recipes of AMD's documentation, untuned. Add hw=mi300x or hw=mi355x for only that GPU's five.
overrides:
  - hw=mi300x,mi355x
  - tune=false
points:
  - model=llama3_8b,llama3_70b precision=bf16,fp8
  - model=deepseek_v3_16b precision=bf16
