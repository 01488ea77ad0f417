"""The former place of these names, until their callers have moved."""

from primus.data.chat.pinning import pin_template, pinned_template

held_template, hold_template = pinned_template, pin_template
