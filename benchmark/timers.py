"""Measurements on a GPU. The timer of a mode takes a function that returns the call, and gives milliseconds."""

import statistics
import time

import torch
import triton

import flag_gems

AVAILABLE = flag_gems.device == "cuda"  # the interpreter's speed says nothing of a GPU's
CALLS_IN_A_GRAPH = 10
CYCLES_A_MS = 2_000_000
LEAST_HEAD_START_MS, MOST_HEAD_START_MS = 0.3, 5  # a call that waits for the device would use up any head start
LONG_CALL_MS = 20  # such a call is a round by itself


def kernel(prepare, warmup_ms, measure_ms):
    """The median device time, with the L2 cache flushed before each call. A slow host shows in short calls."""
    return triton.testing.do_bench(prepare(), warmup=warmup_ms, rep=measure_ms, return_mode="median")


def device(prepare, warmup_ms, measure_ms):
    """As `kernel`, but the GPU idles until the host has queued the whole call."""
    call, flushed = prepare(), torch.empty(256 << 20, dtype=torch.uint8, device="cuda")

    def times_for(milliseconds, least, head_start_ms):
        """Those of the device, and of the host."""
        times, deadline = [], time.perf_counter() + milliseconds / 1e3
        while len(times) < least or time.perf_counter() < deadline:
            before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flushed.zero_()
            torch.cuda._sleep(int(head_start_ms * CYCLES_A_MS))
            start = time.perf_counter()
            before.record()
            call()
            after.record()
            queued = time.perf_counter()
            torch.cuda.synchronize()
            times.append((before.elapsed_time(after), 1e3 * (queued - start)))
        return zip(*times, strict=True)

    _, of_host = times_for(warmup_ms, 1, 0)
    of_device, _ = times_for(measure_ms, 3, min(max(3 * min(of_host), LEAST_HEAD_START_MS), MOST_HEAD_START_MS))
    return statistics.median(of_device)


def operator(prepare, warmup_ms, measure_ms):
    """Wall time between synchronisations. Of short calls, the best of three batches counts."""
    call = prepare()

    def time_calls(count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / count

    if (first := time_calls(1)) > LONG_CALL_MS:
        return first
    estimate = min(time_calls(3) for _ in range(2))
    time_calls(1 + int(warmup_ms / estimate))
    return min(time_calls(1 + int(measure_ms / 3 / estimate)) for _ in range(3))


def each_once(calls):
    """The mean wall time of a list of calls, issued back to back after its first."""
    calls[0]()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls[1:]:
        call()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / (len(calls) - 1)


def cudagraph(prepare, warmup_ms, measure_ms):
    """Replays of a captured graph. A backward is captured only if its forward ran on the same stream."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call = prepare()
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(CALLS_IN_A_GRAPH):
            call()
    return operator(lambda: graph.replay, warmup_ms, measure_ms) / CALLS_IN_A_GRAPH


def peak_megabytes(call):
    """The most memory that tensors hold during the call, those that it finds included."""
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() / 1e6


def copy_gbps():
    """The bandwidth of a large copy, counting bytes read and written."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    times = [kernel(lambda: lambda: target.copy_(source), 10, 20) for _ in range(3)]
    return 2 * source.nbytes / statistics.median(times) / 1e6
