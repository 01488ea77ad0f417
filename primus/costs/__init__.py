"""The terms that the backends' models of memory, traffic and work share. Nothing here imports torch."""
