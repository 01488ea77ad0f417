"""Forwards to the benchmark of the scans."""

from primus.kernels.recurrent_benchmark import time_recurrent as time_recurrent
