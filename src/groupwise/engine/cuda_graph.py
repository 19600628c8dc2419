"""CUDA graphs for decoding: a step's kernels are recorded once, and launched as one for as long as its shapes hold."""

import warnings
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor


class CudaGraphRunner:
    """Runs `step(inputs)`. Whatever else the step reads must stay at its address, and it must not wait for the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shapes: Hashable = None
        self._recorded: Callable[[], Tensor] | None = None

    def __call__(self, step: Callable[[Tensor], Tensor], shapes: Hashable, inputs: Tensor) -> Tensor:
        """The result is overwritten by the next call."""
        if shapes != self._shapes:
            # New shapes run as usual once, since compiling and tuning cannot be recorded. Old ones rarely return.
            self._shapes, self._recorded, self._inputs = shapes, None, inputs.to(self._device, non_blocking=True)
            return step(self._inputs)
        self._inputs.copy_(inputs, non_blocking=True)
        self._recorded = self._recorded or record(partial(step, self._inputs), self._device)
        return self._recorded()


def record(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    graph, stream, usual_mode = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), torch.cuda.get_sync_debug_mode()
    # `graph` alone would not switch back from the stream after a recording that fails.
    with torch.cuda.device(device), torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
        # A wait for the host then raises before CUDA sees it, which leaves the device usable.
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            output = run()
        finally:
            torch.cuda.set_sync_debug_mode(usual_mode)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
