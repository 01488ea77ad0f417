"""Text in the layout of rccl-tests, for made-up runs."""

HEADINGS = """\
#
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
"""
CLOSING = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 1.5\n"
# Each program's redop, root, whether its count is a shard's, whether it checks in place, and its bus factor.
KINDS = {
    "all_reduce": ("sum", -1, False, True, lambda n: 2 * (n - 1) / n),
    "all_gather": ("none", -1, True, True, lambda n: (n - 1) / n),
    "reduce_scatter": ("sum", -1, True, True, lambda n: (n - 1) / n),
    "all_to_all": ("none", -1, True, False, lambda n: (n - 1) / n),
    "broadcast": ("none", 0, False, True, lambda n: 1),
    "send_recv": ("sum", -1, False, False, lambda n: 1),
}
TIMES = {2**20: 31.25, 2**26: 420.5, 2**31: 12000}


def row(op, ranks, size, microseconds, wrong="0"):
    reduction, root, sharded, in_place, factor = KINDS[op]
    algbw = size / microseconds / 1e3
    timed = f"  {microseconds:>7}  {algbw:6.2f}  {algbw * factor(ranks):6.2f}"
    start = f"{size:12}  {size // 4 // (ranks if sharded else 1):12}     float  {reduction:>6}  {root:6}"
    return f"{start}{timed}  {wrong:>5}{timed}  {wrong if in_place else 'N/A':>5}\n"


def log(op="all_reduce", ranks=8, times=TIMES, wrong="0", per_host=8, product="AMD Instinct MI300X", group_size=None):
    groups = [f" Group {rank // group_size:2}" if group_size else "" for rank in range(ranks)]
    devices = "".join(
        f"#  Rank {rank:2}{groups[rank]} Pid {4100 + rank} on gpu-{rank // per_host} device {rank % per_host:2} "
        f"[0000:{rank:02x}:00] {product}\n"
        for rank in range(ranks)
    )
    rows = "".join(row(op, group_size or ranks, size, time, wrong) for size, time in times.items())
    banner = "# nThread 1 nGpus 1 minBytes 1048576 maxBytes 2147483648 step: 2(factor) warmup iters: 5 iters: 20\n"
    return f"{banner}# Using devices\n{devices}RCCL version : 2.26.6\n{HEADINGS}{rows}{CLOSING}"
