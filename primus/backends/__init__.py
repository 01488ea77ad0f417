"""The backends. Each is a package named after it, which defines a subclass of `primus.backends.base.Backend`."""
