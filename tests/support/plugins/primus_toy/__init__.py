"""`backend=toy`, a plug-in for the tests of launchers, sweeps and verbs. It loads no library but torch."""
