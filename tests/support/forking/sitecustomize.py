"""Python imports this as it starts, since the tests put this folder last on PYTHONPATH.

Another `sitecustomize` earlier on the path hides it, and ranks then start afresh unless that one makes the same call.
"""

import rank_relay

rank_relay.hand_over()
