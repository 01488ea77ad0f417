"""An example of a plug-in package for Primus, with one plug-in in each module. Its `conf/` joins the config groups."""
