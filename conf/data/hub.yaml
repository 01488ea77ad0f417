# A Hugging Face dataset, streamed: data.path is its name.
kind: hub
