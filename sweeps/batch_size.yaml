# Speed and memory against the local batch. A batch that cannot fit is skipped.
overrides:
  - model=llama3_8b
  - train.steps=20
  - train.local_batch_size=1,2,4,6,8
