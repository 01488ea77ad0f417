"""Backends. Each is a package of its name, with a subclass of `primus.backends.base.Backend`."""
