"""A plug-in for Primus: `data=sums` and `objective=z_loss`. Its `conf/` joins the config groups."""
