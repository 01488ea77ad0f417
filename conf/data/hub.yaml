# A Hugging Face dataset, streamed.
kind: hub
