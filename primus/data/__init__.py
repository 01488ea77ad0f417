"""The data that a run trains on: where it comes from, how it is tokenised and cached, and how a rank gets batches.

Each source is the module or package of its name, such as `text` for `data=text`, and derives from `base.DataSource`.
Sources share `readers` (file formats), `conversations` (chat records), `tokenizer`, `cache` and `loaders`. `versions`
has the rules by which older runs read their data.
"""
