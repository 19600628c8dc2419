"""CUDA graphs for decoding: a decode step is captured once, and replayed for as long as its shapes stay the same."""

import warnings
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor


class CudaGraphRunner:
    """A runner that captures a decode step in a CUDA graph and replays it. It keeps only the latest shapes' graph.

    Every tensor that the step reads besides its inputs must stay at its address, and the step must not synchronise with
    the host.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shapes: Hashable = None
        self._recorded: Callable[[], Tensor] | None = None

    def __call__(self, step: Callable[[Tensor], Tensor], shapes: Hashable, inputs: Tensor) -> Tensor:
        """Returns `step(inputs)`, from the graph if `shapes` are as in the last call.

        The next call may overwrite it.
        """
        if shapes != self._shapes:
            # New shapes run eagerly once, since compiling and tuning cannot be captured. Old ones rarely return.
            self._shapes, self._recorded, self._inputs = shapes, None, inputs.to(self._device, non_blocking=True)
            return step(self._inputs)
        self._inputs.copy_(inputs, non_blocking=True)
        self._recorded = self._recorded or record(partial(step, self._inputs), self._device)
        return self._recorded()


def record(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Captures `run` in a CUDA graph. Returns a function that replays it and returns its output tensor."""
    graph, stream, usual_mode = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), torch.cuda.get_sync_debug_mode()
    # `graph` alone would not switch back from the stream after a capture that fails.
    with torch.cuda.device(device), torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
        # A sync with the host then raises before CUDA sees it, which leaves the device usable.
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
