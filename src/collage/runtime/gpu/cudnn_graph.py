"""Convolutions through cuDNN's graph interface. The numbers are those of `cudnn_graph.h`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import byref, c_bool, c_float, c_int, c_int64
from itertools import islice
from typing import Any

from collage.errors import DeviceError
from collage.runtime.gpu.cudnn import TYPES
from collage.runtime.gpu.lane import CUDNN, Config, Handle, Lane, Launcher, Pointers

# Each type of attribute, with the C type of its elements.
_HANDLE, _DATA_TYPE, _BOOLEAN, _INTEGER = (0, Handle), (1, c_int), (2, c_bool), (3, c_int64)
_FLOAT, _POINTER, _CONVOLUTION_MODE = (4, c_float), (6, Handle), (7, c_int)
_HEURISTIC_MODE, _NUMERICAL_NOTE, _POINTWISE_MODE = (8, c_int), (11, c_int), (14, c_int)
_DESCRIPTOR, _BEHAVIOR_NOTE = (15, Handle), (19, c_int)

# Each kind of descriptor: its number, and its attributes' numbers and types.
_KINDS: dict[str, tuple[int, dict[str, tuple[int, Any]]]] = {
    "pointwise": (0, {"mode": (0, _POINTWISE_MODE), "precision": (1, _DATA_TYPE)}),
    "window": (1, {
        "precision": (100, _DATA_TYPE), "mode": (101, _CONVOLUTION_MODE),
        "rank": (106, _INTEGER), "dilations": (102, _INTEGER), "strides": (103, _INTEGER),
        "after": (104, _INTEGER), "before": (105, _INTEGER),
    }),
    "engine": (2, {"numerics": (1303, _NUMERICAL_NOTE), "behavior": (1305, _BEHAVIOR_NOTE)}),
    "choice": (3, {"engine": (300, _DESCRIPTOR)}),
    "heuristic": (4, {
        "mode": (200, _HEURISTIC_MODE), "graph": (201, _DESCRIPTOR), "results": (202, _DESCRIPTOR),
    }),
    "plan": (5, {
        "handle": (400, _HANDLE), "choice": (401, _DESCRIPTOR), "workspace": (402, _INTEGER),
    }),
    "convolve": (10, {
        "alpha": (700, _FLOAT), "beta": (701, _FLOAT), "window": (702, _DESCRIPTOR),
        "w": (703, _DESCRIPTOR), "x": (704, _DESCRIPTOR), "y": (705, _DESCRIPTOR),
    }),
    "apply": (13, {
        "pointwise": (750, _DESCRIPTOR), "x_factor": (754, _FLOAT), "b_factor": (755, _FLOAT),
        "x": (751, _DESCRIPTOR), "b": (752, _DESCRIPTOR), "y": (753, _DESCRIPTOR),
    }),
    "graph": (15, {"handle": (800, _HANDLE), "operations": (801, _DESCRIPTOR)}),
    "arguments": (16, {
        "ids": (1000, _INTEGER), "pointers": (1001, _POINTER), "workspace": (1003, _POINTER),
    }),
    "tensor": (17, {
        "alignment": (900, _INTEGER), "dtype": (901, _DATA_TYPE), "sizes": (902, _INTEGER),
        "strides": (903, _INTEGER), "id": (906, _INTEGER), "is_virtual": (907, _BOOLEAN),
    }),
}  # fmt: skip
_OPERANDS = ("input", "weights", "residual", "bias", "output")  # A tensor's id is its place here.
_ADD, _RELU, _CROSS_CORRELATION = 0, 100, 1
_RANKED, _FALLBACK = 3, 2  # heuristics
_TENSOR_CORES, _NARROWS_INPUTS, _NARROWS_SUMS, _NONDETERMINISTIC = 0, 1, 2, 4  # numerical notes
_COMPILES_ON_LOADING = 0  # a note on behavior. Such an engine takes seconds for each layer.
_MOST_CHOICES, _MOST_NOTES, _MOST_WORKSPACE = 64, 16, 1 << 30


class _Descriptor:
    """With attributes it is final. It keeps the descriptors that it refers to alive."""

    def __init__(self, kind: str, **attributes: Any) -> None:
        (number, self._known), self._attributes = _KINDS[kind], attributes
        self.handle = CUDNN.made("BackendCreateDescriptor", number)
        for name, given in attributes.items():
            values = given if isinstance(given, Sequence) else [given]
            attribute, (type_, _) = self._known[name]
            elements = self._array(name, values)
            CUDNN(
                "BackendSetAttribute", self.handle, attribute, type_, c_int64(len(values)), elements
            )
        if attributes:
            CUDNN("BackendFinalize", self.handle)

    def _array(self, name: str, values: Sequence[Any]) -> Any:
        _, (_, element) = self._known[name]
        return (element * len(values))(*(getattr(value, "handle", value) for value in values))

    def read(self, name: str, room: Sequence[Any]) -> list[Any]:
        """Descriptors are filled in place, so `room` holds empty ones."""
        (attribute, (type_, _)), count = self._known[name], c_int64()
        elements = self._array(name, room)
        CUDNN(
            *("BackendGetAttribute", self.handle, attribute, type_),
            *(c_int64(len(room)), byref(count), elements),
        )
        return list(room if type_ == _DESCRIPTOR[0] else elements)[: count.value]


def _tensor(config: Config, shape: Sequence[int], number: int) -> _Descriptor:
    _, channels, height, width = shape
    inner = (
        (1, width * channels, channels) if config["channels_last"] else (height * width, width, 1)
    )
    is_virtual = number >= len(_OPERANDS)
    return _Descriptor(
        "tensor",
        alignment=16,
        dtype=TYPES["float32" if is_virtual else config["dtype"]],
        sizes=shape,
        strides=(channels * height * width, *inner),
        id=number,
        is_virtual=is_virtual,
    )


def _operations(config: Config) -> list[_Descriptor]:
    shape, single = config["output"], TYPES["float32"]
    shapes = config["input"], config["filters"], shape, (1, shape[1], 1, 1), shape
    data, filters, residual, bias, output = (
        _tensor(config, own, number) for number, own in enumerate(shapes)
    )
    # The compiled engines expect a residual, and do not read one that is weighted with zero.
    steps: list[tuple[int, dict[str, Any]]] = [
        (_ADD, {"b": residual, "b_factor": float(config["has_residual"])}),
        (_ADD, {"b": bias, "b_factor": 1}),
    ]
    steps += [(_RELU, {})] * (config["activation"] == "relu")
    results = [*(_tensor(config, shape, len(_OPERANDS) + i) for i in range(len(steps))), output]
    window = _Descriptor(
        "window",
        precision=single,
        mode=_CROSS_CORRELATION,
        rank=2,
        dilations=config["dilations"],
        strides=config["strides"],
        before=config["pads"],
        after=config["pads"],
    )
    found = [
        _Descriptor("convolve", alpha=1, beta=0, window=window, w=filters, x=data, y=results[0])
    ]
    for (mode, operand), x, y in zip(steps, results, results[1:], strict=False):
        pointwise = _Descriptor("pointwise", mode=mode, precision=single)
        found.append(_Descriptor("apply", pointwise=pointwise, x=x, x_factor=1, y=y, **operand))
    return found


def _plans(lane: Lane, config: Config) -> Iterator[tuple[_Descriptor, int]]:
    """In cuDNN's own ranking, with the bytes of workspace that each needs."""
    graph = _Descriptor("graph", handle=lane.cudnn, operations=_operations(config))
    barred = {_NARROWS_INPUTS, _NARROWS_SUMS, _NONDETERMINISTIC}
    barred |= set() if config["rounds"] else {_TENSOR_CORES}
    for mode in (_RANKED, _FALLBACK):
        heuristic = _Descriptor("heuristic", graph=graph, mode=mode)
        room = [_Descriptor("choice") for _ in range(_MOST_CHOICES)]
        for choice in heuristic.read("results", room):
            (engine,) = choice.read("engine", [_Descriptor("engine")])
            numerics, behavior = (
                engine.read(n, [0] * _MOST_NOTES) for n in ("numerics", "behavior")
            )
            if barred.isdisjoint(numerics) and _COMPILES_ON_LOADING not in behavior:
                with suppress(DeviceError):  # Only now does cuDNN say whether it supports this.
                    plan = _Descriptor("plan", handle=lane.cudnn, choice=choice)
                    if (size := plan.read("workspace", [0])[0]) <= _MOST_WORKSPACE:
                        yield plan, size


def convolution(lane: Lane, config: Config, binary: str) -> Launcher:
    """output = activation(convolution + residual + bias), by the plan of a rank, or the last."""
    if not (plans := list(islice(_plans(lane, config), config["heuristic"] + 1))):
        raise DeviceError("cuDNN has no engine for a convolution")
    plan, workspace = plans[-1]
    lane.reserve(workspace)

    def launch(pointers: Pointers) -> None:
        given = [pointers.get(name, pointers["output"]) for name in _OPERANDS]
        arguments = _Descriptor(
            "arguments", ids=range(len(given)), pointers=given, workspace=lane.workspace.address
        )
        CUDNN("BackendExecute", lane.cudnn, plan.handle, arguments.handle)

    return launch
