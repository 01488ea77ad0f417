"""As after 0.3.2, when the public cast to MXFP8 is the fast one."""
