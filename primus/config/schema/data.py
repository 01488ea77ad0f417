"""The `data.*` keys: what a run trains on, and how it is read."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import StrictBool

from primus.config.schema.effects import (
    DERIVED,
    HELD,
    KERNELS,
    LABEL,
    LOSS,
    NOTHING,
    SAMPLES,
    TOKENS,
)
from primus.config.schema.ranges import (
    BelowOne,
    Degree,
    Fraction,
    Positive,
    Size,
    Text,
)


@dataclass(frozen=True)
class Data:
    name: Annotated[Text, LABEL] = "mock"
    kind: Annotated[Text, SAMPLES] = "mock"
    """The kind of data source, which `data=OPTION` sets: `mock`, `text`, `tokens`, `hub`, `chat`, `preference`,
    `video`, or a plug-in's."""
    path: Annotated[Text | tuple[Text, ...] | None, TOKENS] = None
    """The data to read: a file, a folder or a glob, or a list of them. For `data=hub` it is a Hugging Face dataset's
    name, and chats can be given by such a name too. For `data=video` it is a manifest or a folder."""
    weights: Annotated[tuple[Positive, ...] | None, SAMPLES] = None
    """The mixing weights, one for each entry of `data.path`, which set its share of the samples. By default each
    entry is weighted by its number of tokens."""
    field: Annotated[Text | None, TOKENS] = None
    """The column that holds the text, token ids, messages or caption. By default Primus finds it, if there is only
    one candidate."""
    tokenizer: Annotated[Text, TOKENS] = "bytes"
    """The tokenizer: `bytes`, which is built in, or a Hugging Face name or folder."""
    tokenizer_revision: Annotated[Text | None, TOKENS | HELD] = None
    """The branch, tag or commit of the tokenizer on the Hugging Face Hub. A run records the commit, and keeps using
    it."""
    trust_remote_code: Annotated[StrictBool, NOTHING] = False
    """Whether the Python files in a tokenizer's repository may be run. `model.trust_remote_code=true` allows that
    too."""
    shuffle: Annotated[StrictBool, SAMPLES] = True
    """Whether samples are shuffled. The order follows from `seed`, and is different in each epoch."""
    holdout: Annotated[BelowOne | None, SAMPLES | DERIVED] = None
    """The fraction of local text, chats or clips that is held out for evaluation. By default it is 0.01 if
    `eval.every` is set, and otherwise 0."""
    eval_path: Annotated[Text | None, LOSS] = None
    """Local text, chats or clips to evaluate on, in place of a part held out by `data.holdout`."""
    cache_dir: Annotated[Text | None, NOTHING] = None
    """The folder in which tokens or latents are cached. By default it is under `primus` in the user's cache folder."""
    workers: Annotated[Degree | None, NOTHING] = None
    """The number of CPU cores that tokenise text on each node. By default it is all that the process may use."""
    reader_version: Annotated[Literal[1, 2, 3], TOKENS | HELD] = 3
    """The version of the rules by which files become samples. A run keeps the version that it began with, so that it
    resumes on the same samples."""
    revision: Annotated[Text | None, TOKENS | HELD] = None
    """The branch, tag or commit of the dataset on the Hugging Face Hub. A run records the commit, and keeps using
    it. For several datasets, the form is `NAME@COMMIT,NAME@COMMIT`."""
    subset: Annotated[Text | None, TOKENS] = None
    """The subset (configuration) of the Hugging Face dataset."""
    split: Annotated[Text, TOKENS] = "train"
    """The split of the Hugging Face dataset to train on."""
    eval_split: Annotated[Text, LOSS] = "validation"
    """The split of the Hugging Face dataset to evaluate on."""
    chat_template: Annotated[Text | None, TOKENS] = None
    """The chat template that turns a conversation into text: `chatml`, `plain`, `raw`, a Jinja file, or the name or
    folder of a model that has a template. By default it is the tokenizer's."""
    template_date: Annotated[Text, TOKENS] = "2025-01-01"
    """The date that a chat template gets if it asks for today's. It is fixed, so that a run's tokens do not change
    from day to day."""
    template_kwargs: Annotated[dict[str, Any], TOKENS] = dataclasses.field(default_factory=dict, hash=False)
    """Variables for the chat template, each given as `+data.template_kwargs.NAME=VALUE`, such as `enable_thinking`.
    A record's `chat_template_kwargs` beat them."""
    template_sha256: Annotated[Text | None, TOKENS | HELD] = None
    """The hash of the chat template that was checked at launch. Primus sets it, and the run keeps using its copy of
    that template."""
    metadata: Annotated[Text | tuple[Text, ...], TOKENS] = ()
    """The columns or fields of chat records that are not meant for the model, and are ignored. Common ones, such as
    `id`, need not be listed."""
    max_left_out: Annotated[Fraction, NOTHING] = 0.05
    """The most data that may be left out before the run is refused. For chats it is the fraction of trained tokens
    in conversations that are too long for a sample. For video it is the fraction of clips."""
    reasoning: Annotated[Literal["keep", "drop"], TOKENS] = "keep"
    """What happens to the reasoning in chats. With `keep`, every trained turn is trained with its reasoning, and the
    data is refused if that cannot be done. `drop` removes the reasoning."""
    train_on: Annotated[Literal["assistant", "last", "all"], SAMPLES] = "assistant"
    """The tokens of a chat that count in the loss: the assistant's turns (`assistant`), only its last turn (`last`),
    or every token (`all`)."""
    pack: Annotated[StrictBool | None, SAMPLES | DERIVED] = None
    """Whether each sample is packed with as many whole conversations as fit. If false, it holds one conversation or
    one pair. By default it is true, unless the model cannot keep packed conversations apart."""
    group_by_length: Annotated[StrictBool | None, SAMPLES | DERIVED] = None
    """Whether each step takes unpacked conversations of about one length, and pads them only to the next of a few
    lengths. If false, all are padded to `train.seq_len`. By default it is true with `backend=transformers`."""
    isolate_documents: Annotated[StrictBool | None, SAMPLES] = None
    """Whether attention is masked between the documents packed into a sample, and each document's positions start at
    0. By default it is on for chats, and off for text and tokens."""
    frames: Annotated[Size, SAMPLES | KERNELS] = 81
    """The number of frames in the longest clip. It must be one more than a multiple of 4."""
    height: Annotated[Size, SAMPLES | KERNELS] = 480
    """The height of a clip, in pixels."""
    width: Annotated[Size, SAMPLES | KERNELS] = 832
    """The width of a clip, in pixels."""
    fps: Annotated[Positive, SAMPLES] = 16.0
    """The frame rate that clips are resampled to, whatever the rate of their files."""
    min_frames: Annotated[Size | None, TOKENS] = None
    """The fewest frames that a clip may have without counting as too short. By default it is 5. A still image is
    never too short."""
    buckets: Annotated[StrictBool, TOKENS] = True
    """Whether clips are bucketed, so that each keeps its aspect ratio within `data.height` x `data.width` pixels in
    all, and a short clip keeps its length. If false, every clip is cropped to that size, and must have `data.frames`
    frames."""
