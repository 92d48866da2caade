"""Chooses a model's context, slots and devices. It is given the sizes, and loads nothing."""

from collections.abc import Callable, Iterator
from functools import cache

from cortexlite.ipc.errors import InvalidInput, NoSpace, format_size
from cortexlite.ipc.loading import Device, Load, Profile
from cortexlite.worker.llama.context import MICRO_BATCH_ROWS, ContextMemory

_MAX_SLOTS = 64
# All slots' recurrent states or sliding windows may take this, or an eighth of the weights if more.
_STATES_BYTES = 2**29
_SMALLEST_CONTEXT = 2048  # a context shrinks no further to fit the memory budget
_SMALLEST_FOR_GPU = 4096  # nor below this to fit the GPU: layers go to the CPU instead
_GPU_RESERVE = 2**30  # on each GPU, for its driver and the display
_PROCESS_BYTES = 70 * 10**6  # the worker itself


def usable(devices: list[Device]) -> list[Device]:
    """The GPUs that llama.cpp will use. It takes an integrated one only if there is no other."""
    return [device for device in devices if not device.integrated] or devices


class Fit:
    def __init__(
        self,
        load: Load,
        devices: list[Device],
        measure: Callable[[int, int], ContextMemory],  # given cells and slots
        *,
        recurrent: bool,
        window: int,
        companion_bytes: int = 0,
    ) -> None:
        """`companion_bytes` is for a projector and a draft model. They go on any GPU in use."""
        self._companion_bytes = companion_bytes
        self._load = load
        self._measure = cache(measure)
        self._recurrent = recurrent
        self._window = window
        self._gpus = usable(devices)
        self._gpu_free = sum(max(0, gpu.free - _GPU_RESERVE) for gpu in self._gpus)
        vram = sum(gpu.total for gpu in self._gpus if gpu.own_memory)
        self._budget = load.budget + vram if load.budget_adds_gpus else load.budget
        self._layers = len(load.sizes.layers) + 1  # llama.cpp counts the output too

    def profile(self) -> Profile:
        load = self._load
        if load.gpu_layers and not self._gpus:
            raise InvalidInput(
                f"{load.gpu_layers} GPU layers were asked for, but this build of llama.cpp sees no "
                "GPU. For NVIDIA, install the driver and rebuild: CMAKE_ARGS=-DGGML_CUDA=on pip "
                "install --force-reinstall --no-cache-dir --no-deps llama-cpp-python==0.3.38",
                "ngl",
            )
        context = self._affordable_context()
        shrunk = f"The context is {context}, to fit the memory budget. "
        note = shrunk if context < load.context else ""
        if load.gpu_layers is not None:
            layers = min(load.gpu_layers, self._layers)
            return self._profile(context, layers, [], note + "The GPU's layers were asked for.")
        if not self._gpus:
            return self._profile(context, 0, [], note + "There is no GPU.")
        return self._all_layers_on_gpu(context, note) or self._some_layers_on_gpu(context)

    def _all_layers_on_gpu(self, context: int, note: str) -> Profile | None:
        """To make them fit, experts move to the CPU first, and then the context shrinks."""
        for shorter in self._halved(context, _SMALLEST_FOR_GPU):
            why = f"The context is {shorter}, to fit the GPU. " if shorter < context else note
            for experts in self._cpu_expert_choices():
                if self._gpu_memory(shorter, self._layers, experts) <= self._gpu_free:
                    if experts:
                        why += f"The experts of {len(experts)} layers stay on the CPU. "
                    return self._profile(
                        shorter, self._layers, experts, why + "Every layer fits the GPU."
                    )
        return None

    def _some_layers_on_gpu(self, context: int) -> Profile:
        """As many layers as fit, with the shortest context and all experts on the CPU."""
        shortest = min(self._halved(context, _SMALLEST_FOR_GPU))
        experts = max(self._cpu_expert_choices(), key=len)
        fitting = (
            count
            for count in range(self._layers)
            if self._gpu_memory(shortest, count, experts) <= self._gpu_free
        )
        layers = max(fitting, default=0)
        why = (
            f"With a context of {shortest}, the GPU has room for {layers} of {self._layers} layers."
        )
        if not layers:
            return self._profile(context, 0, [], why)
        return self._profile(shortest, layers, experts, why)

    def _affordable_context(self) -> int:
        for context in self._halved(self._load.context, _SMALLEST_CONTEXT):
            if (needed := self._total_memory(context)) <= self._budget:
                return context
        raise NoSpace(
            f"{self._load.name} needs about {format_size(needed)} of memory "
            f"({format_size(self._load.sizes.total)} of weights, and a context of {context}), "
            f"and the budget is {format_size(self._budget)}. "
            "Lower --context, choose a smaller quantisation, or raise --memory.",
            "model",
            "insufficient_memory",
        )

    def _halved(self, context: int, smallest: int) -> Iterator[int]:
        """The contexts to try, longest first. One that was asked for does not shrink."""
        yield context
        while context > smallest and not self._load.fixed_context:
            yield (context := max(context // 2, smallest))

    def _cpu_expert_choices(self) -> Iterator[list[int]]:
        """Lists of the layers whose experts stay on the CPU, from none to all.

        Each list is spread evenly, so that several GPUs which share the layers all gain room.
        """
        moe = [layer for layer, size in enumerate(self._load.sizes.experts) if size]
        for count in range(len(moe) + 1):
            yield [moe[step * len(moe) // count] for step in range(count)]

    def _cells(self, context: int) -> int:
        return max(context, self._load.cells)

    def _extra_slot_bytes(self, context: int, slots: int) -> int:
        """What the slots after the first add to the cache: their states or sliding windows."""
        cells = self._cells(context)
        return self._measure(cells, slots).cache - self._measure(cells, 1).cache

    def _slots(self, context: int) -> int:
        """As many as `_STATES_BYTES` allows, and at least two."""
        slots, allowed = _MAX_SLOTS, max(_STATES_BYTES, self._load.sizes.total // 8)
        generates = self._load.task == "generation"
        while (
            generates and slots > 2 and (states := self._extra_slot_bytes(context, slots)) > allowed
        ):
            slots = max(2, min(slots * allowed // states, slots * 3 // 4))
        return slots

    def _context_memory(self, context: int) -> ContextMemory:
        return self._measure(self._cells(context), self._slots(context))

    def _total_memory(self, context: int) -> int:
        weights = self._load.sizes.total + self._companion_bytes
        return weights + sum(self._context_memory(context)) + _PROCESS_BYTES

    def _gpu_memory(self, context: int, layers: int, cpu_experts: list[int]) -> int:
        """llama.cpp offloads the output first, and then the last layers."""
        if not layers:
            return 0
        sizes, memory = self._load.sizes, self._context_memory(context)
        offloaded = range(self._layers - layers, self._layers - 1)
        weights = sizes.output + self._companion_bytes + sum(sizes.layers[n] for n in offloaded)
        weights -= sum(sizes.experts[n] for n in cpu_experts if n in offloaded)
        cache_share = len(offloaded) / max(len(sizes.layers), 1)
        return weights + round(memory.cache * cache_share) + memory.compute

    def _profile(self, context: int, layers: int, cpu_experts: list[int], reason: str) -> Profile:
        cells, slots = self._cells(context), self._slots(context)
        states = self._extra_slot_bytes(context, slots) if self._load.task == "generation" else 0
        return Profile(
            max_length=context,
            cells=cells,
            slots=slots,
            recurrent=self._recurrent or (states > 0 and not self._window),
            window=self._window,
            own_windows=0 < self._window * slots < cells - MICRO_BATCH_ROWS,
            state_bytes=states // (slots - 1),
            gpu_layers=layers,
            cpu_experts=cpu_experts,
            memory=self._total_memory(context),
            gpu_memory=self._gpu_memory(context, layers, cpu_experts),
            budget=self._budget,
            reason=reason,
        )
