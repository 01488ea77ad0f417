"""Carries out a run on the launching side: claims its folder, starts it, observes it, sweeps and exports."""
