"""The base class of loaders, and the parts that loaders share."""
